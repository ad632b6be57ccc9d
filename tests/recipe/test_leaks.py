"""Held-out data never influence a model, and the results expose leaks and confounds in the corpus."""

import numpy as np
import pytest
import soundfile

from helpers.in_process import run_in_process
from helpers.recipe import EVERY_KIND, prepare_options, read_metric, read_rows, read_tsv, write_rows
from helpers.tables import assert_rows_match
from voxmood.experiment.experiment import load_experiment
from voxmood.stages.fuse import FusionResult
from voxmood.stages.systems import SystemResult
from voxmood.storage.serialization import load_object, split_arrays


def write_altered_audio(source_path, output_path):
    """Write the first half of `source_path`, reversed."""
    samples, rate = soundfile.read(source_path)
    soundfile.write(output_path, samples[: len(samples) // 2][::-1], rate)
    return output_path


def list_leaves(node, arrays):
    """Return the keys and scalars of the JSON data `node` in order, with the named `arrays` expanded."""
    if isinstance(node, dict | list | tuple):
        children = node.items() if isinstance(node, dict) else node
        return [leaf for child in children for leaf in list_leaves(child, arrays)]
    return arrays[node].ravel().tolist() if node in arrays else [node]


def read_trained_parameters(fit_directory):
    """Return everything that a fit learnt or selected, as a flat list for each component."""
    fusion = load_object(FusionResult, fit_directory / "fusion/fusion.safetensors")
    components = {"fusion": (fusion.fusions, fusion.margin, fusion.search_result)}
    for path in fit_directory.glob("systems/*/system.safetensors"):
        result = load_object(SystemResult, path)
        components[path.parent.name] = result.system, result.search_result
    parameters = {name: list_leaves(*split_arrays(component)) for name, component in components.items()}
    for name in ("ubm", "extractor", "network"):
        parameters[name] = [path.read_bytes() for path in sorted(fit_directory.rglob(f"{name}.safetensors"))]
    return parameters


def test_fold_model_is_independent_of_held_out_audio_and_labels(sheet, tmp_path):
    rows = [row | {"id": row["speaker"], "fold": index % 2 + 1} for index, row in enumerate(read_rows(sheet)[:20])]
    altered_path = write_altered_audio(rows[0]["path"], tmp_path / "altered.wav")
    altered_rows = [rows[0] | {"path": altered_path, "score": 900, "age": 3}, *rows[1:]]
    for name, corpus_rows in (("original", rows), ("altered", altered_rows)):
        source = write_rows(tmp_path / f"{name}.csv", corpus_rows, drop=["split"])
        run_in_process(
            "run.sh", *prepare_options(tmp_path, source, EVERY_KIND, exp=name), "--stop-stage", 9, cwd=tmp_path
        )
    original_fits, altered_fits = tmp_path / "original/fits", tmp_path / "altered/fits"

    def list_changed_components(fold):
        original, altered = (read_trained_parameters(fits / fold) for fits in (original_fits, altered_fits))
        # Training and held-out i-vectors are solved in shared float32 batches, whose size affects rounding.
        tolerances = {name: 1e-4 * (name in ("ridge", "windows", "gated")) for name in original}
        return {name for name in original if original[name] != pytest.approx(altered[name], abs=tolerances[name])}

    # Fold 1 holds out the altered speaker, s001. Fold 2 trains on that speaker, and is the positive control.
    assert list_changed_components("fold1") == set()
    systems = {"ridge", "windows", "summary", "present", "gated", "baseline-age"}
    assert list_changed_components("fold2") >= {"ubm", "extractor", "network", "fusion", *systems}

    tables = [path.relative_to(original_fits) for path in original_fits.glob("fold1/**/*.tsv")]
    assert {table.parent.name for table in tables} >= {"fusion", "net", *systems}
    for table in tables:
        original, altered = (read_tsv(fits / table) for fits in (original_fits, altered_fits))
        others = [[row for row in rows if row["id"] != "s001"] for rows in (altered, original)]
        assert_rows_match(*others, 1.5e-4)  # that rounding can change the last printed digit


def test_default_model_and_other_predictions_are_independent_of_held_out_audio_and_labels(sheet, tmp_path):
    rows = [row | {"id": row["speaker"]} for row in read_rows(sheet)]
    altered_rows = [row if row["split"] == "train" else row | {"score": 90 - int(row["score"])} for row in rows]
    altered_rows[-1]["path"] = write_altered_audio(rows[-1]["path"], tmp_path / "altered.wav")
    # The experiments do not share --data: cached results could hide a leak in the analysis.
    for name, corpus_rows in (("original", rows), ("altered", altered_rows)):
        source = write_rows(tmp_path / f"{name}.csv", corpus_rows)
        run_in_process("run.sh", "--source", source, "--target", "score", "--exp", name, cwd=tmp_path)

    for file_name in ("model/arrays.safetensors", "model/manifest.json"):
        assert (tmp_path / "original" / file_name).read_bytes() == (tmp_path / "altered" / file_name).read_bytes()

    def read_predictions(path):
        columns = ("prediction", "interval_low", "interval_high")
        return {row["id"]: [row.get(column) for column in columns] for row in read_tsv(path)}

    for table in ("predictions.tsv", *(f"predictions/{system}.tsv" for system in ("profile", "prosody", "ivector"))):
        original, altered = (read_predictions(tmp_path / name / table) for name in ("original", "altered"))
        assert len(original) == 12
        assert [key for key in original if original[key] != altered[key]] == [rows[-1]["id"]], table


def test_audit_reports_shared_speakers_and_duplicates_and_verdict_uses_unseen_speakers(sheet, tmp_path):
    rows = [row | {"split": row["split"].replace("dev", "test")} for row in read_rows(sheet)]
    rows[20]["speaker"] = rows[0]["speaker"]
    samples, rate = soundfile.read(rows[1]["path"], dtype="int16")
    soundfile.write(tmp_path / "copy.flac", samples, rate)
    rows[21]["path"] = tmp_path / "copy.flac"
    source, exp = write_rows(tmp_path / "s.csv", rows), tmp_path / "exp"
    output = " ".join(run_in_process("run.sh", *prepare_options(tmp_path, source), cwd=tmp_path).split())
    assert "test shares 1 speaker with train (s001)" in output
    assert "train also has the audio of 1 recording of test" in output
    assert "RMSE on test, unseen speakers" in output
    counts = {row["subset"]: row["n"] for row in read_tsv(exp / "results.tsv") if row["system"] == "final"}
    assert counts == {"all": "12", "unseen": "10", "halves": "18"}
    speaker_means = {row["speaker"]: row["prediction"] for row in read_tsv(exp / "predictions/baseline-speaker.tsv")}
    assert float(speaker_means["s001"]) == float(rows[0]["score"])
    duplicates = sorted((row["audio"], row["speaker"]) for row in read_tsv(exp / "duplicates.tsv"))
    assert duplicates == [("1", "s002"), ("1", "s022")]


def test_confounded_labels_favour_the_baselines_and_give_a_negative_verdict(sheet, tmp_path):
    rows, exp = read_rows(sheet), tmp_path / "exp"
    for row, label in zip(rows, np.random.default_rng(0).permutation(30), strict=True):
        row |= {"score": label, "end": 3 + label / 30, "site": "ab"[int(label > 14)]}
    source = write_rows(tmp_path / "s.csv", rows, drop=["split"])
    output = run_in_process(
        "run.sh", *prepare_options(tmp_path, source), "--confounds", "site", "--folds", 3, cwd=tmp_path
    )
    mean_baseline_rmse = read_metric(exp, "baseline-mean", "rmse", "cv")
    assert read_metric(exp, "baseline-duration", "rmse", "cv") < 0.2 * mean_baseline_rmse
    assert read_metric(exp, "baseline-site", "rmse", "cv") < 0.6 * mean_baseline_rmse
    assert read_metric(exp, "final", "rmse", "cv") > 0.9 * mean_baseline_rmse
    assert "Verdict: final is worse than the best trivial baseline" in output


def test_duplicate_audio_in_another_container_stays_in_one_outer_and_inner_fold(sheet, tmp_path):
    rows = read_rows(sheet)[:10]
    for row in rows[:10]:
        samples, rate = soundfile.read(row["path"], dtype="int16")
        soundfile.write(path := tmp_path / f"{row['speaker']}.flac", samples[1234:], rate)
        rows.append(row | {"path": path, "speaker": f"other {row['speaker']}"})
    source = write_rows(tmp_path / "s.csv", rows, drop=["split"])
    run_in_process("run.sh", *prepare_options(tmp_path, source), "--folds", 2, "--stop-stage", 1, cwd=tmp_path)
    experiment = load_experiment(tmp_path / "exp")
    folds = [keys for fit in experiment.fits for keys in (*fit.inner, *fit.held_out.values())]
    assert len(folds) == 8  # two outer folds, and two inner folds in each of three fits
    for keys in folds:
        assert len(keys) == 2 * len({experiment.bags[key].speaker.split()[-1] for key in keys}) > 0
