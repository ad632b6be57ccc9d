"""Stage 9: each fit's fusions, including `final`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmood.clinical.follow_up import FollowUpModel, fit_follow_up
from voxmood.experiment.experiment import FitData
from voxmood.jobs.targets import BuildTarget
from voxmood.learners.training_vectors import LazyMatrix
from voxmood.stages.systems import (
    StoredPredictions,
    SystemTarget,
    VectorSystemTarget,
    write_fit_predictions,
)
from voxmood.storage.digests import compute_digest
from voxmood.storage.serialization import load_object, save_object
from voxmood.training.degradation import DegradationModel, fit_degradation_model
from voxmood.training.fusion import Fusion, compute_margin, fit_final, fit_with_covariates
from voxmood.training.selection import SearchResult
from voxmood.training.specs import COVARIATES, FINAL, WITH_COVARIATES
from voxmood.training.systems import System, VectorSystem
from voxmood.training.training_set import UnitPredictions

FUSION_FILE = "fusion.safetensors"


@dataclass(frozen=True)
class FusionResult:
    fusions: dict[str, Fusion]  # in dependency order
    predictions: dict[str, StoredPredictions]
    margin: float | None  # half the width of a score's interval
    search_result: SearchResult
    degradation_model: DegradationModel | None
    interval_scales: StoredPredictions  # by unit; empty without `degradation_model`
    follow_up: FollowUpModel | None


@dataclass(eq=False)
class FusionTarget(BuildTarget):
    stage = 9

    directory: Path
    data: FitData
    systems: Mapping[str, SystemTarget]

    def describe_inputs(self) -> dict[str, Any]:
        config, visits = self.data.experiment.config, compute_digest(self.data.experiment.visits)
        return {**self.data.stamp_inputs, "fusions": config.fusions, "final": config.final, "the visits": visits}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return {f"system {name}": system for name, system in self.systems.items()}

    def load_result(self) -> FusionResult:
        return load_object(FusionResult, self.directory / FUSION_FILE)

    def build_files(self) -> None:
        data, config = self.data, self.data.experiment.config
        results = {name: system.load_result() for name, system in self.systems.items()}
        predictions = {name: result.predictions.to_dict() for name, result in results.items()}
        predicts = {name: config.get_output_type(name) for name in [*self.systems, *config.fusions]}
        fusions = {}
        for name, weights in config.fusions.items():
            members = {member: predicts[member] for member in weights}
            fusions[name] = Fusion(predicts[name], members, tuple(weights.values()))
            predictions[name] = fusions[name].predict(predictions, data.rating)
        fusions[FINAL], search_result = fit_final(config.final, data.training, predictions, predicts)
        predictions[FINAL] = fusions[FINAL].predict(predictions, data.rating)
        if COVARIATES in results:
            fusions[WITH_COVARIATES] = fit_with_covariates(data.training, predictions)
            predictions[WITH_COVARIATES] = fusions[WITH_COVARIATES].predict(predictions, data.rating)
        stack = fusions[FINAL].stack
        assert stack
        by_weight = [name for _, name in sorted(zip(-stack.weights, fusions[FINAL].members, strict=True))]
        used = [name for member in by_weight for name in sorted(config.expand_dependencies([member]))]
        used_systems = {name: results[name].system for name in used if name in results}
        degradation_model, scales = self._fit_degradation_model(used_systems, predictions[FINAL])
        margin = follow_up = None
        if data.rating.scale:
            # A stack's members were selected on the same bags, so the selection is repeated when measuring its errors.
            candidates = config.final.members if config.final.rule == "stack" else fusions[FINAL].members
            margin = compute_margin({name: predicts[name] for name in candidates}, data.training, predictions, scales)
            follow_up = fit_follow_up(data.build_trajectories(data.training.validation_bags, predictions))
        stored = {name: StoredPredictions.from_dict(predictions[name]) for name in fusions}
        stored_scales = StoredPredictions.from_dict(scales)
        result = FusionResult(fusions, stored, margin, search_result, degradation_model, stored_scales, follow_up)
        save_object(self.staging_directory / FUSION_FILE, result)
        for name, fusion in fusions.items():
            write_fit_predictions(self.staging_directory / f"{name}.tsv", data, predictions[name], fusion.predicts)

    def _fit_degradation_model(
        self, systems: Mapping[str, System], final: UnitPredictions
    ) -> tuple[DegradationModel | None, UnitPredictions]:
        """Return the model and the interval scales. It reads the first longest augmented vector of `systems`."""
        candidates = []
        for name, system in systems.items():
            if not (isinstance(target := self.systems[name], VectorSystemTarget) and isinstance(system, VectorSystem)):
                continue
            if system.input in target.copies:
                candidates.append((target, system.input, next(iter(system.predictors.values()))[0].projection))
        if not candidates:
            return None, {}
        target, name, projection = max(candidates, key=lambda candidate: len(candidate[2].centre))
        vectors = target.read_input(name, False).arrays
        if not (fitted := fit_degradation_model(name, vectors, projection, self.data.training, final)):
            return None, {}
        model, scales = fitted
        if keys := [unit.key for unit in self.data.held_out if unit.key in vectors]:
            scales |= zip(keys, model.predict_interval_scales(LazyMatrix(vectors, keys))[:, None], strict=True)
        return model, scales
