"""Migrations of a model's manifest from each released format to the next. They do not change its predictions."""

from typing import Any

import numpy as np

from voxmood.storage.serialization import rename_keys
from voxmood.vectors.baselines import digest_category

Json = dict[str, Any]  # each array is represented by its name

_FORMAT_2_NODES = (
    *("decoding", "speech_spans", "diarization", "preprocessing", "mfcc"),
    *("pitch", "encoder", "praat", "interviewer_statistics"),
)


def migrate_model(model: Json, arrays: dict[str, np.ndarray], format_version: int) -> Json:
    """Return the manifest's `model` of `format_version` in the current format. `arrays` may gain entries."""
    if format_version < 2:
        model = _migrate_format_1(model, arrays)
    if format_version < 3:
        _migrate_format_2(model)
    return model


def _migrate_format_2(model: Json) -> None:
    model["analysis_versions"] = dict.fromkeys(_FORMAT_2_NODES, 1)
    rename_keys(model, "", harm="degradation_model")
    rename_keys(model, "degradation_model", gauge="distortion_regressor", clean_reading="clean_distortion")
    for predictor in ("systems.*.predictors.*.*", "degradation_model.distortion_regressor"):
        rename_keys(model, f"{predictor}.projection", fill="imputation_values")
    for stack in ("fusions.*.stack", "systems.*.gate.calibration"):
        rename_keys(model, f"{stack}.curve", spread="standard_deviation", reach="z_score_range")
    rename_keys(model, "rating", classed_by="source_scale")
    rename_keys(model, "ubms.*", usual_log_likelihoods="log_likelihood_range")
    rename_keys(model, "follow_up", longest="max_elapsed")
    rename_keys(model, "repeatability", figures="metrics")
    rename_keys(model, "training_audio", most_clipped="max_clipped_fraction", usual="reference_ranges")
    rename_keys(model, "training_audio", least_speech_seconds="min_speech_seconds")
    for code in (code for stored in model["vectors"].values() for code in stored["vector"].get("codes", ())):
        code["categories"] = [digest_category(code["column"], text) for text in code["categories"]]
    audio = model["training_audio"]  # the first front end's served for all
    model["training_audio"] = dict.fromkeys(model["front_ends"], audio) if audio else {}


def _migrate_format_1(model: Json, arrays: dict[str, np.ndarray]) -> Json:
    model |= {"ubms": {}, "extractors": {}, "networks": {}, "vectors": {}}
    for name, stored in model.pop("inputs").items():
        match stored.pop("type"):
            case "extractor":
                extractor = stored.pop("extractor")
                model["extractors"][name] = extractor.pop("variability")
                model["ubms"][name] = stored | extractor
            case "network":
                model["networks"][name] = stored
            case _:
                model["vectors"][name] = {"vector": _migrate_vector(stored), "size": stored["size"]}
    for members in ("systems", "fusions"):
        rename_keys(model, f"{members}.*", kind="predicts", learners="predictors")
    for stack in ("fusions.*.stack", "systems.*.gate.calibration"):
        rename_keys(model, stack, bend="curve")
    for system in model["systems"].values():
        for predictors in system.get("predictors", {}).values():
            predictors[:] = [_migrate_predictor(predictor, arrays) for predictor in predictors]
    return model


def _migrate_vector(old: Json) -> Json:
    """Keep only the options of the vector's own kind: format 1 stored those of every kind."""
    new = {"kind": old["kind"], "version": 1, "front_end": old["front_end"] or ""}
    new |= {key: old[key] for kind, key in (("lgbp_top", "planes"), ("join", "join")) if old["kind"] == kind}
    if pin := old["encoder"]:
        new |= {"encoder": pin["hub_name"] or "", "revision": pin["revision"], "pin": pin}
    return new


def _migrate_predictor(old: Json, arrays: dict[str, np.ndarray]) -> Json:
    """Infer the learner, which format 1 did not store. The SVM and the RVM become ridge, which predicts identically."""

    def add_array(values: Any) -> str:
        arrays[name := f"added {len(arrays)}"] = np.asarray(values)
        return name

    parameters = {"weights": old["weights"], "bias": old["bias"]}
    parameters |= {"offset": add_array(old["offset"]), "span": add_array(old["span"])}
    learner = {"learner": "glm" if old["link"] in ("logistic", "softmax") else "ridge", "version": 1}
    if kernel := old["kernel"]:
        support = arrays[old["support"]]
        parameters |= {"support": old["support"], "squares": add_array(np.vecdot(support, support))}
        parameters["scale"] = add_array(kernel["scale"])
        learner |= {"kernel": kernel["name"], "standardise": False}  # the projection holds any standardisation
    is_score = old["link"] in ("identity", "logistic")
    return {"learner": learner, "projection": old["projection"], "parameters": parameters, "is_score": is_score}
