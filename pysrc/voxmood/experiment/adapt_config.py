"""Adapt a configuration to a corpus: remove the systems that it can't run, and add the implicit ones."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from voxmood.data.labels import OutputType
from voxmood.data.turns import INTERVIEWER
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, suggest_name
from voxmood.experiment.conf_files import to_mapping
from voxmood.experiment.config import Config
from voxmood.learners import Ridge, Svm
from voxmood.training import specs
from voxmood.training.specs import BASELINE, CHANGE, COVARIATES, SystemSpec, VectorCandidate, VectorSystemSpec
from voxmood.vectors.baselines import ColumnCode
from voxmood.vectors.kinds import Columns, Duration, Interviewer, NonSpeech
from voxmood.vectors.vector import Vector, expand_parts

# An underfitted baseline inflates every system's advantage, so each searches linear and RBF learners.
_BASELINE_LEARNERS = {
    **{f"learner=ridge kernel=linear alpha={a:g}": Ridge(alpha=a) for a in (100.0, 3.0, 0.3)},
    **{f"learner=ridge kernel=rbf alpha={a:g}": Ridge(kernel="rbf", alpha=a, landmarks=100) for a in (100.0, 3.0, 0.3)},
    **{f"learner=svm kernel=rbf C={cost:g}": Svm(kernel="rbf", C=cost, landmarks=100) for cost in (0.3, 3.0)},
}


def select_systems(config: Config, requested: Sequence[str], train: Sequence[Utterance]) -> Config:
    """Keep the `requested` systems (all, if empty) that can be trained on the rows `train`, and their inputs."""
    names = [*config.systems, *config.fusions]
    if unknown := sorted(set(requested) - set(names)):
        raise UserError(f"--systems: the configuration has no system '{unknown[0]}'. {suggest_name(unknown[0], names)}")
    selected = config.expand_dependencies(requested or names)
    left_out: dict[str, str] = {}
    for name in names:
        if name in selected:
            reason = _get_exclusion_reason(config, config.systems[name], train) if name in config.systems else None
            inherited = [left_out[other] for other in sorted(config.get_dependencies(name)) if other in left_out]
            if reason or inherited:
                left_out[name] = reason or inherited[0]
    selected -= left_out.keys()

    members = [name for name in config.final.members if name in selected]
    members = members or [name for name in names if name in selected and config.get_output_type(name) != "presence"]
    if not members:
        reasons = "".join(f" {name}: {reason}." for name, reason in left_out.items())
        raise UserError(f"no system is left that predicts the rating.{reasons} Check --conf and --systems.")

    systems = {name: system for name, system in config.systems.items() if name in selected}
    used = {name for system in systems.values() for name in config.get_inputs(system)}
    extractors = {name: spec for name, spec in config.extractors.items() if name in used}
    networks = {name: spec for name, spec in config.networks.items() if name in used}
    vectors = {name: vector for name, vector in config.vectors.items() if name in used}
    front_ends = {spec.front_end for inputs in (extractors, networks, vectors) for spec in inputs.values()} - {""}
    if not front_ends and any(map(has_speech, train)):
        front_ends = {next(iter(config.front_ends))}  # the baselines need one
    return Config(
        general=config.general,
        front_ends={name: spec for name, spec in config.front_ends.items() if name in front_ends},
        extractors=extractors,
        networks=networks,
        vectors=vectors,
        systems=systems,
        fusions={name: weights for name, weights in config.fusions.items() if name in selected},
        final=specs.FinalSpec(config.final.rule, tuple(members)),
        left_out=left_out,
    )


def has_speech(row: Utterance) -> bool:
    return row.source is not None or "kaldi_feats" in row.columns


def add_table_systems(values: dict[str, Any], supplied: Iterable[str]) -> dict[str, Any]:
    """Return the YAML `values` with a ridge system for each `supplied` --vectors name that they don't define."""
    vectors, systems = (to_mapping(values.get(section), section) for section in ("vectors", "systems"))
    for name in supplied:
        if name not in vectors:
            vectors[name] = {"kind": "table"}
            systems[name] = {"input": name, "clip": "4", "alpha": ["100", "10", "1", "0.1"]}
    return values | {"vectors": vectors, "systems": systems}


def _get_exclusion_reason(config: Config, system: SystemSpec, train: Sequence[Utterance]) -> str | None:
    """Return why `system` can't be trained on the rows `train`, or None if it can."""
    inputs = config.get_inputs(system)
    needs_speech = any(name not in config.vectors or config.vectors[name].reads_features for name in inputs)
    if needs_speech and not any(map(has_speech, train)):
        return "the corpus has no audio, because it has no column named 'path'"
    for name in expand_parts(config.vectors, inputs):
        vector = config.vectors[name]
        if vector.analyser and config.front_ends[vector.front_end].front_end is None:
            return "it needs audio, and its front end reads existing features"
        if reason := vector.obstacle(name, train):
            return reason
    if system.gates and system.predicts != "score":
        return "two-model regression needs scores, and the labels are classes"
    if system.parts and not any(row.columns.get("part", "") in system.parts for row in train):
        return f"no training row is of part {' or '.join(system.parts)}"
    return None


def add_change_system(config: Config) -> Config:
    """Add `change`: a ridge on the input of `final`'s first vector system, weighting within-speaker differences."""
    systems = [config.systems[name] for name in config.final.members if name in config.systems]
    candidates = [system.candidates[-1] for system in systems if isinstance(system, VectorSystemSpec)]
    if CHANGE in config.systems or not candidates:
        return config
    use = specs.VectorInputOptions(layers=candidates[0].use.layers, within_speakers=0.8)
    learner = Ridge(clip=4, alpha=2, private_rank=1 / 3)
    change = VectorSystemSpec("score", (), (VectorCandidate(candidates[0].input, "", learner, use),))
    return dataclasses.replace(config, systems=config.systems | {CHANGE: change})


def add_covariates(config: Config, predicts: OutputType, columns: Sequence[str], train: Sequence[Utterance]) -> Config:
    """Add a linear system on `columns` and their squares. A kernel model would store training rows, such as ages."""
    if not columns:
        return config
    vector = Columns(codes=tuple(ColumnCode.from_covariate(column, train) for column in columns), with_squares=True)
    grid = tuple(VectorCandidate(COVARIATES, f"alpha={a:g}", Ridge(alpha=a)) for a in (30.0, 3.0, 0.3, 0.03, 0.003))
    systems = config.systems | {COVARIATES: VectorSystemSpec(predicts, (), grid)}
    return dataclasses.replace(config, vectors=config.vectors | {COVARIATES: vector}, systems=systems)


def add_baselines(config: Config, predicts: OutputType, confounds: Sequence[str], rows: Iterable[Utterance]) -> Config:
    """Add systems on `confounds` and other inputs that should be uninformative. `final` never uses them."""
    rows, inputs = list(rows), dict[str, Vector]()
    codes = [ColumnCode.from_rows(column, rows) for column in confounds]
    if front_end := next(iter(config.front_ends), None):
        inputs = {"duration": Duration(front_end=front_end), "non-speech": NonSpeech(front_end=front_end)}
        if any(row.turns or row.diarize != "never" for row in rows):
            inputs[INTERVIEWER] = Interviewer(front_end=front_end)
    reserved = {*inputs, INTERVIEWER, "mean", "majority", "speaker", "trend", "confounds"}
    inputs |= {code.column + "-column" * (code.column in reserved): Columns(codes=(code,)) for code in codes}
    if len(codes) > 1:
        inputs["confounds"] = Columns(codes=tuple(codes))
    vectors = {BASELINE + name: vector for name, vector in inputs.items()}
    systems = dict(config.systems)
    for name in vectors:
        grid = tuple(VectorCandidate(name, description, learner) for description, learner in _BASELINE_LEARNERS.items())
        systems[name] = VectorSystemSpec(predicts, (), grid)
    return dataclasses.replace(config, vectors=config.vectors | vectors, systems=systems)
