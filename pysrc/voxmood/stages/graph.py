"""The build targets of all of an experiment's fits, with their directories, stages and dependencies."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from voxmood.analysis.cache import RowSet
from voxmood.analysis.diarization.diarizer import Conversation, Diarization
from voxmood.analysis.front_end import Mfcc
from voxmood.analysis.landmarks import Landmarks
from voxmood.data.bags import Unit
from voxmood.experiment.conf_files import reserve_unique_name
from voxmood.experiment.config import ExtractorSpec, NetworkSpec
from voxmood.experiment.experiment import Experiment, FitData
from voxmood.experiment.fits import is_background
from voxmood.ivector.options import UbmOptions
from voxmood.jobs.targets import BuildTarget
from voxmood.stages.analysis_targets import NodeTarget
from voxmood.stages.evaluate import ResultsTarget
from voxmood.stages.extract_ivectors import IvectorsTarget, import_extractor
from voxmood.stages.fit_targets import FitTargets
from voxmood.stages.fuse import FusionTarget
from voxmood.stages.make_mfcc import DuplicatesTarget, FeaturesTarget, FrontEndGroup, KaldiFeaturesTarget
from voxmood.stages.make_vectors import VectorsGroup, VectorsTarget
from voxmood.stages.model_target import ModelTarget
from voxmood.stages.systems import PooledSystemTarget, SystemTarget, VectorSystemTarget
from voxmood.stages.train_ivector_extractor import ExtractorTarget, StatisticsTarget
from voxmood.stages.train_nnets import NetworkTarget
from voxmood.stages.train_ubm import UbmTarget
from voxmood.storage.directories import PRIVATE_PREFIX, get_digest_cache
from voxmood.training.specs import BASELINE, PooledSystemSpec, VectorCandidate, VectorSystemSpec
from voxmood.training.training_set import list_units, make_fold_splits
from voxmood.vectors.vector import Vector, expand_parts

STAGES = range(1, 11)


class StageGraph:
    def __init__(self, experiment: Experiment, *, dry_run: bool = False) -> None:
        self.experiment, self._config = experiment, experiment.config
        self._data, self._device = Path(experiment.settings.data), experiment.settings.device
        self._targets: dict[Hashable, BuildTarget] = {}
        self._directories: set[str] = set()
        self._row_set = RowSet(experiment.utterances, get_digest_cache(self._data, dry_run))
        self.features = {name: self._add_features(name) for name in self._config.front_ends}
        self.duplicates: DuplicatesTarget | None = None
        if isinstance(first := next(iter(self.features.values()), None), FeaturesTarget):
            node, inputs = Landmarks(first.node.front_end), dict[str, BuildTarget]({"the features": first})
            target = DuplicatesTarget(self._data / "landmarks", node, self._row_set, stage=1, inputs=inputs)
            self.duplicates = self._add_target(target)
        self._vectors: dict[str, VectorsTarget] = {}
        for name, vector in self._config.vectors.items():
            self._vectors[name] = self._add_vector(name, vector)
        self._copies = self._add_augmented_copies()
        fits = [self._add_fit(FitData(experiment, fit)) for fit in experiment.fits]
        measures = self._add_named_measures()
        model = self._add_target(ModelTarget(experiment.directory / "model", fits[-1], measures))
        self._add_target(ResultsTarget(experiment.directory, experiment, fits, model, measures))

    def get_targets(self, stage: int) -> list[BuildTarget]:
        return [target for target in self._targets.values() if target.stage == stage]

    def get_grouped_targets(self, stage: int) -> list[BuildTarget]:
        """Return the targets of a stage as its step runs them: those that decode audio share their tasks."""
        front_end_targets = [target for target in self.get_targets(1) if isinstance(target, NodeTarget)]
        targets, directory = self.get_targets(stage), self._data / f"{PRIVATE_PREFIX}.stage{stage}"
        if stage == 1 and front_end_targets:
            others = [target for target in targets if target not in front_end_targets]
            return [FrontEndGroup(directory, front_end_targets), *others]
        members = [target for target in targets if isinstance(target, NodeTarget | VectorsTarget)]
        if stage == 5 and members:
            rows = self.experiment.utterances
            return [VectorsGroup(directory, members, front_end_targets, self._corpus_units, rows, self._device)]
        return targets

    def _add_target[Target: BuildTarget](self, target: Target, contents: Hashable = None) -> Target:
        """Return the target of the same type and `contents`, if any. Else add `target`, with a unique directory."""
        key = type(target).__name__, id(target) if contents is None else contents
        if key not in self._targets:
            target.directory = Path(reserve_unique_name(str(target.directory), self._directories))
            self._targets[key] = target
        return self._targets[key]  # type: ignore[return-value]

    @cached_property
    def _turns(self) -> NodeTarget[Conversation]:
        return self._add_target(NodeTarget(self._data / "turns", Diarization(), self._row_set, stage=1))

    def _add_features(self, name: str) -> BuildTarget:
        """Add the features of the front end `name`. Front ends that differ only in `frames` share them."""
        front_end, directory = self._config.front_ends[name].front_end, self._data / "features" / name
        if front_end is None:
            return self._add_target(KaldiFeaturesTarget(directory, self._row_set), contents="existing")
        inputs: dict[str, BuildTarget] = {"the turns": self._turns}
        target = FeaturesTarget(directory, Mfcc(front_end), self._row_set, with_lists=True, stage=1, inputs=inputs)
        return self._add_target(target, contents=front_end)

    @cached_property
    def _corpus_units(self) -> list[Unit]:
        return self.experiment.get_units(key for key in self.experiment.bags if not is_background(key))

    def _add_vector(self, name: str, vector: Vector) -> VectorsTarget:
        features, analysis, units = self.features.get(vector.front_end), None, self._corpus_units
        if isinstance(features, FeaturesTarget) and vector.analyser:
            analyser = vector.analyser.bind_front_end(features.node.front_end)
            analysis = NodeTarget(
                self._data / analyser.get_directory(name, features.directory.name),
                analyser,
                self._row_set,
                stage=1 if analyser.is_quick else 5,
                keys=[key for unit in units for key in unit.utterances],
                inputs={"the features": features},
            )
            analysis = self._add_target(analysis, contents=analyser)
        front_ends = {vector.front_end: self._config.front_ends[vector.front_end]} if features else {}
        directory, parts = self._data / "vectors" / name, [self._vectors[part] for part in vector.parts]
        target = VectorsTarget(directory, vector, units, self._row_set, front_ends, features, analysis, parts)
        return self._add_target(target)

    def _add_named_measures(self) -> VectorsTarget | None:
        """Return the reported variant of the first vector that has named measures."""
        for name, vector in self._config.vectors.items():
            if vector.measure_names:
                is_same = vector.reported_variant == vector
                return self._vectors[name] if is_same else self._add_vector(f"{name}~readable", vector.reported_variant)
        return None

    def _add_augmented_copies(self) -> dict[str, VectorsTarget]:
        """Return the augmented copies of each vector that comes from the audio and that a system reads."""
        config, experiment = self._config, self.experiment
        systems = [system for name, system in config.systems.items() if not name.startswith(BASELINE)]
        inputs = dict.fromkeys(candidate.input for system in systems for candidate in system.candidates)
        inputs = {name: None for name in inputs if config.general.degraded_copies and self._is_from_audio(name)}
        has_other_bags = experiment.settings.folds_from and not experiment.shares_extractors
        directory = (experiment.directory if has_other_bags else self._data) / "copies"
        copies: dict[str, VectorsTarget] = {}
        for name in filter(self._is_from_audio, expand_parts(config.vectors, inputs)):
            target = replace(
                self._vectors[name],
                directory=directory / name,
                units=experiment.get_units(experiment.augmented_bags),
                parts=[copies.get(part, self._vectors[part]) for part in config.vectors[name].parts],
                copy_count=config.general.degraded_copies,
            )
            copies[name] = self._add_target(target)
        return {name: copies[name] for name in inputs}

    def _is_from_audio(self, name: str) -> bool:
        vectors = self._config.vectors
        front_ends = {vectors[part].front_end for part in expand_parts(vectors, [name])} - {""}
        return bool(front_ends) and all(self._config.front_ends[key].front_end for key in front_ends)

    def _add_fit(self, data: FitData) -> FitTargets:
        config = self._config
        ivectors = {name: self._add_ivectors(data, name, spec) for name, spec in config.extractors.items()}
        networks = {name: self._add_networks(data, name, spec) for name, spec in config.networks.items()}
        vectors: dict[str, VectorsTarget | IvectorsTarget] = {**self._vectors, **ivectors}
        systems: dict[str, SystemTarget] = {}
        for name, spec in config.systems.items():
            directory, inputs = data.directory / "systems" / name, [candidate.input for candidate in spec.candidates]
            if isinstance(spec, PooledSystemSpec):
                target: SystemTarget = PooledSystemTarget(directory, data, spec, {key: networks[key] for key in inputs})
            else:
                gates = {gate: systems[gate] for gate in sorted(spec.gates)}
                copies = {key: self._copies[key] for key in inputs if key in self._copies}
                target = VectorSystemTarget(directory, data, spec, {key: vectors[key] for key in inputs}, gates, copies)
            systems[name] = self._add_target(target)
        members = {name: system for name, system in systems.items() if not name.startswith(BASELINE)}
        fusion = self._add_target(FusionTarget(data.directory / "fusion", data, members))
        turns = self._turns if any(spec.front_end for spec in config.front_ends.values()) else None
        return FitTargets(data, self.features, turns, ivectors, self._vectors, networks, systems, fusion)

    def _add_ivectors(self, data: FitData, name: str, spec: ExtractorSpec) -> IvectorsTarget:
        """Add stages 2 to 4. Extractors with equal UBM options share a UBM and, with equal windows, its statistics."""
        features, frames = self.features[spec.front_end], self._config.front_ends[spec.front_end].frames
        device, per_window = self._device, self._needs_windows(name)
        if spec.imported:  # nothing is trained, so all fits share the targets
            imported_ubm, imported, window = import_extractor(Path(spec.imported), frames)
            experiment, directory = self.experiment, self.experiment.directory / "imported" / name
            units = experiment.get_units(experiment.bags)
            statistics = StatisticsTarget(directory / "stats", features, imported_ubm, frames, units, window, device)
            statistics = self._add_target(statistics, contents=name)
            ivectors = IvectorsTarget(directory / "ivectors", statistics, imported, per_window, device)
            return self._add_target(ivectors, contents=name)
        train, window = data.train + data.background, spec.options.window
        seed, size_to_data = self.experiment.settings.seed, self._config.general.size_to_data
        iterations = "" if spec.ubm.ubm_iters == UbmOptions.ubm_iters else f"-{spec.ubm.ubm_iters}iters"
        directory = data.extractor_directory / "ubm" / f"{spec.front_end}-{spec.ubm.num_gauss}{iterations}"
        ubm = UbmTarget(directory, features, train, frames, spec.ubm, seed, size_to_data, device)
        ubm = self._add_target(ubm, contents=(data, spec.front_end, spec.ubm))
        directory = data.extractor_directory / "stats" / f"{ubm.directory.name}-{window:g}s"
        statistics = StatisticsTarget(directory, features, ubm, frames, train + data.held_out, window, device)
        statistics = self._add_target(statistics, contents=(ubm, window))
        directory = data.extractor_directory / "extractor" / name
        extractor = ExtractorTarget(directory, statistics, train, spec.options, seed, size_to_data, device)
        directory = data.extractor_directory / "ivectors" / name
        return self._add_target(IvectorsTarget(directory, statistics, self._add_target(extractor), per_window, device))

    @cached_property
    def _vector_candidates(self) -> list[VectorCandidate]:
        systems = [system for system in self._config.systems.values() if isinstance(system, VectorSystemSpec)]
        return [candidate for system in systems for candidate in system.candidates]

    def _needs_windows(self, name: str) -> bool:
        return any(candidate.input == name and candidate.use.windows for candidate in self._vector_candidates)

    def _needs_inner_folds(self, data: FitData, network: str) -> bool:
        """Return whether model selection or calibration needs out-of-fold predictions of `network`."""
        config, uses = self._config, [candidate.use for candidate in self._vector_candidates]
        readers = {use.gate for use in uses if use.gate and use.gate_mode == "soft"}
        if not data.fit.chooses_on_dev:
            readers |= config.expand_dependencies(config.final.members) | {use.gate for use in uses if use.gate}
            readers |= {name for name, system in config.systems.items() if len(system.candidates) > 1}
        return any(network in config.get_inputs(config.systems[name]) for name in readers & config.systems.keys())

    def _add_networks(self, data: FitData, name: str, spec: NetworkSpec) -> list[NetworkTarget]:
        members: dict[str, tuple[Sequence[Unit], Sequence[Unit]]] = {}  # training units and scored units
        if not spec.from_folds:
            members["all"] = data.train, data.held_out
        if spec.from_folds or self._needs_inner_folds(data, name):
            for number, (train, fold) in enumerate(make_fold_splits(data.training.folds), 1):
                scored_units = list_units(fold) + (data.held_out if spec.from_folds else [])
                members[f"inner{number}"] = list_units(train), scored_units
        first_seed = self.experiment.settings.seed + (1 if spec.from_folds else 0)  # inner fold N always gets seed + N
        targets = [
            NetworkTarget(
                directory=data.directory / "nnet" / name / member,
                features=self.features[spec.front_end],
                frames=self._config.front_ends[spec.front_end].frames,
                options=spec.options,
                train=train,
                targets=data.training.encode_targets(train, spec.predicts).tolist(),
                num_classes=data.rating.count_classes(spec.predicts),
                scored=scored,
                seed=seed,
                device=self._device,
            )
            for seed, (member, (train, scored)) in enumerate(members.items(), first_seed)
        ]
        return list(map(self._add_target, targets))
