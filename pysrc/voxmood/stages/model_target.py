"""Stage 9, second part: the model folder, assembled from the last fit's targets."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxmood.analysis.diarization.diarizer import Conversation
from voxmood.clinical.reliability import estimate_reliability, group_test_retest_scores
from voxmood.data.bags import average_parts
from voxmood.data.disclosure import MIN_SHARING_SPEAKERS, round_range, round_to_range
from voxmood.evaluation.baselines import compute_constant_output
from voxmood.jobs.targets import BuildTarget
from voxmood.model import schema
from voxmood.model.directory import ARRAYS, MANIFEST, MODEL_CARD, save_model
from voxmood.model.schema import Model, NamedMeasures, Repeatability, StoredNetwork, StoredUbm, StoredVector
from voxmood.model.scorer import sample_units, score_split_halves
from voxmood.nnet.trained import TrainedNetwork
from voxmood.stages.feature_store import read_matrices
from voxmood.stages.fit_targets import FitTargets
from voxmood.stages.fuse import FusionResult
from voxmood.stages.make_vectors import VectorsTarget
from voxmood.stages.systems import (
    SystemResult,
)
from voxmood.stages.train_nnets import NETWORK_FILE
from voxmood.storage.directories import OwnedDirectory
from voxmood.storage.serialization import load_object
from voxmood.training.rating_recovery import RatingRecovery, measure_rating_recovery
from voxmood.training.specs import CHANGE, COVARIATES, FINAL, WITH_COVARIATES
from voxmood.training.training_set import UnitPredictions
from voxmood.vectors.vector import expand_parts

SPLIT_HALF_SAMPLE = 1200, 12, 60  # seconds of speech, and the minimum and maximum number of recordings


@dataclass(eq=False)
class ModelTarget(BuildTarget):
    stage = 9
    file_names = (MANIFEST, ARRAYS)

    directory: Path
    fit: FitTargets
    measures: VectorsTarget | None  # the vector with named measures

    def describe_inputs(self) -> dict[str, Any]:
        experiment = self.fit.data.experiment
        options = {"keep_systems": experiment.config.general.keep_systems, "interview": experiment.settings.interview}
        return {"synthetic": experiment.is_synthetic, "cutoff": experiment.condition, **options}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {"the fusion": self.fit.fusion} | ({"the measures": self.measures} if self.measures else {})

    def build_files(self) -> None:
        data, config, fused = self.fit.data, self.fit.data.experiment.config, self.fit.fusion.load_result()
        results = {name: target.load_result() for name, target in self.fit.fusion.systems.items()}
        systems, fusions = {name: result.system for name, result in results.items()}, fused.fusions
        predictions = {name: result.predictions for name, result in results.items()} | fused.predictions
        if config.general.keep_systems == "used":
            members = {**systems, **fusions}
            roots = [name for name in (FINAL, WITH_COVARIATES, CHANGE) if name in members]
            used = {name for root in roots for name in schema.list_required_members(members, root)}
            systems = {name: system for name, system in systems.items() if name in used}
            fusions = {name: fusion for name, fusion in fusions.items() if name in used}
        inputs = [system.input for system in systems.values()]
        extractors = [name for name in inputs if name in config.extractors]
        ubms = list(dict.fromkeys(filter(None, [self.fit.flag_inputs[1], *extractors])))
        model = Model(
            rating=data.rating,
            front_ends=config.front_ends,
            ubms={name: self._load_ubm(name) for name in ubms},
            extractors={name: self.fit.ivectors[name].load_extractor().variability for name in extractors},
            networks={name: self._load_network(name) for name in inputs if name in config.networks},
            vectors={name: self._describe_vector(name) for name in expand_parts(config.vectors, inputs)},
            systems=systems,
            fusions=fusions,
            margin=fused.margin,
            constant=compute_constant_output(data).tolist(),
            training_audio=self.fit.describe_audio(),
            synthetic=data.experiment.is_synthetic,
            degradation_model=fused.degradation_model,
            finds_patient=data.experiment.settings.interview != "false",
            follow_up=fused.follow_up,
            measures=self._summarise_measures(),
            rating_recovery=self._measure_rating_recovery({name: results[name] for name in systems}, fused),
        )
        model = replace(model, analysis_versions={node.name: node.version for node in model.list_nodes()})
        if fused.margin is not None and any(code.is_personal for code in model.covariate_codes):
            # Its margin was measured with the withheld columns. That of `final` was measured with no covariate.
            fusion = fusions[WITH_COVARIATES]
            fusion = replace(fusion, margin=max(fusion.margin or 0, fused.margin))
            model = replace(model, fusions=fusions | {WITH_COVARIATES: fusion})
        screening = {}
        for name in model.members:
            if rule := self.fit.fit_screening_rule(predictions[name].to_dict(), model.get_output_type(name)):
                screening[name] = rule
        model = replace(model, screening=screening)
        repeatability = self._estimate_repeatability(model, predictions[FINAL].to_dict())
        save_model(self.staging_directory, replace(model, repeatability=repeatability))

    def _measure_rating_recovery(
        self, results: Mapping[str, SystemResult], fused: FusionResult
    ) -> RatingRecovery | None:
        """`results` are those of the stored systems. Return None if one of them is a network."""
        training = self.fit.data.training
        in_sample = {name: result.in_sample_predictions.to_dict() for name, result in results.items()}
        if not all(in_sample.values()):
            return None
        for name, fusion in fused.fusions.items():
            if in_sample.keys() >= fusion.members.keys():
                in_sample[name] = fusion.predict(in_sample, training.rating)
        # The covariates need no recording. A system for other parts would leave no bag that all systems predict.
        units = in_sample[FINAL].keys()
        in_sample = {k: v for k, v in in_sample.items() if k not in (COVARIATES, WITH_COVARIATES) and v.keys() >= units}
        return measure_rating_recovery(training, in_sample, fused.predictions[FINAL].to_dict())

    def _summarise_measures(self) -> NamedMeasures | None:
        vectors = read_matrices(self.measures.read_specifiers()) if self.measures else {}
        groups = {u.key: bag.group for bag in self.fit.data.training.bags for u in bag.units if u.key in vectors}
        if not (self.measures and groups):
            return None
        rows, speakers = np.array([vectors[key][0] for key in groups], float), np.unique_inverse([*groups.values()])[1]
        percentiles = np.full((3, rows.shape[1]), np.nan)
        for index, values in enumerate(rows.T):
            if len(set(speakers[~np.isnan(values)])) >= MIN_SHARING_SPEAKERS:
                low, median, high = np.nanpercentile(values, [5, 50, 95]).tolist()
                rounded_low, rounded_high = round_range(low, high)
                percentiles[:, index] = rounded_low, round_to_range(median, high - low), rounded_high
        return NamedMeasures(self.measures.vector, percentiles)

    def _estimate_repeatability(self, model: Model, final: UnitPredictions) -> Repeatability | None:
        """Estimate test-retest reliability if there are enough repeats, else split-half reliability on a sample."""
        data, store = self.fit.data, self.fit.store
        if not model.rating.scale or model.is_constant:
            return None
        width = model.rating.scale.high - model.rating.scale.low
        averages = ((bag, average_parts(bag, final)) for bag in data.training.validation_bags)
        scores = [(bag, average[0]) for bag, average in averages if average is not None]
        if metrics := estimate_reliability(group_test_retest_scores(scores, data.experiment.visits), False, width):
            return Repeatability("takes", {name: astuple(estimate) for name, estimate in metrics.items()})
        if not (store and (scorer := self.fit.create_scorer(model)).reads_only_audio):
            return None
        units = sample_units(data.train, {key: row.seconds for key, row in store.quality.items()}, *SPLIT_HALF_SAMPLE)
        keys = [key for unit in units for key in unit.utterances if key in store.quality]
        conversations = self.fit.conversations
        rows = {key: conversations.get(key, Conversation()).fix_turns(data.experiment.utterances[key]) for key in keys}
        groups = {unit.key: bag.group for bag in data.training.bags for unit in bag.units}
        pairs = score_split_halves(scorer, rows, units, {key: store.get_recording_time(key, 0.5) for key in keys})
        metrics = estimate_reliability([(groups[unit.key], pair) for unit, pair in pairs.items()], True, width)
        return Repeatability("halves", {name: astuple(metrics[name]) for name in metrics}) if metrics else None

    def merge_results(self) -> None:
        """Delete the model card, which describes the previous model. Stage 10 writes a new one."""
        OwnedDirectory(self.directory.parent, "output").remove_outdated([f"{self.directory.name}/{MODEL_CARD}"])

    def _load_ubm(self, name: str) -> StoredUbm:
        statistics, training_range = self.fit.ivectors[name].statistics, self.fit.read_log_likelihoods(name)[1]
        front_end = self.fit.data.experiment.config.extractors[name].front_end
        return StoredUbm(front_end, statistics.load_ubm(), statistics.window, training_range)

    def _load_network(self, name: str) -> StoredNetwork:
        spec, members = self.fit.data.experiment.config.networks[name], self.fit.networks[name]
        paths = [member.directory / NETWORK_FILE for member in (members if spec.from_folds else members[:1])]
        return StoredNetwork(spec.front_end, [load_object(TrainedNetwork, path) for path in paths])

    def _describe_vector(self, name: str) -> StoredVector:
        target = self.fit.vectors[name]
        vector = target.vector.for_model(target.analysis.get_pin() if target.analysis else "")
        return StoredVector(vector, sum(block.size for block in target.layout))
