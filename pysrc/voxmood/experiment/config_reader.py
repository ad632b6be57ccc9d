"""Convert the YAML's sections to a validated `Config`, expanding each grid."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from voxmood.analysis.options import FrameOptions, FrontEndSpec
from voxmood.data.columns import parse_number
from voxmood.data.labels import OutputType, Task
from voxmood.errors import UserError, suggest_name
from voxmood.experiment import conf_files
from voxmood.experiment.conf_files import FrontEndSource, check_grid_size, expand_grid, normalise_keys, to_mapping
from voxmood.experiment.config import Config, ExtractorSpec, GeneralOptions, NetworkSpec
from voxmood.ivector.options import ExtractorOptions, UbmOptions
from voxmood.learners import LEARNERS
from voxmood.nnet.options import NetworkOptions
from voxmood.options import build_options, list_option_names, option
from voxmood.training import specs
from voxmood.training.specs import PoolingCandidate, VectorCandidate
from voxmood.vectors.kinds import VECTOR_KINDS
from voxmood.vectors.vector import Vector

type Entry = tuple[str, Any, str]  # an entry of a section: its name, its values, and its origin for error messages
type Values = Mapping[str, Any]

INPUT_SECTIONS = ("extractors", "networks", "vectors")
SECTIONS = ("front_ends", *INPUT_SECTIONS, "systems", "fusions", "final", "scales")
DEFAULT_VECTOR_KIND, DEFAULT_LEARNER = "table", "ridge"
_RESERVED_NAMES = (specs.FINAL, specs.COVARIATES, specs.WITH_COVARIATES, specs.FOLLOW_UP)
_STORED_ONLY = ("version", "pin")  # fields that a model folder stores and the YAML can't set
_KINDS = {name: cls for name, cls in VECTOR_KINDS.items() if not cls.is_baseline}
_LEARNERS = {name: cls for tag, cls in LEARNERS.items() for name in (tag, *cls.aliases)}


@dataclass(frozen=True)
class _EntryOptions:
    """Keys that the reader interprets itself. Each section accepts only some of them."""

    existing: Annotated[bool, option("use the feats.scp and vad.scp of a Kaldi data directory")] = False
    import_from: Annotated[str, option("the directory of an extractor trained by Kaldi or voxmood")] | None = None
    predicts: Annotated[Literal["auto", "score", "class", "presence"], option("the output for a score target")] = "auto"
    members: Annotated[Literal["all", "folds"], option("one network on the training set, or one per fold")] = "all"
    in_final: Annotated[bool, option("whether `final` may use this system without naming it")] = True


def _list_keys(*classes: type) -> list[str]:
    return [name for name in list_option_names(*classes) if name not in _STORED_ONLY]


def _extract_options[T](cls: type[T], values: Values, origin: str) -> T:
    """Build `cls` from the non-null `values` that are its options, and ignore the others."""
    keys = _list_keys(cls)
    options = {key: value for key, value in values.items() if key in keys and value is not None}
    return build_options(cls, options, origin)


def _check_reference(name: Any, defined: Mapping[str, Any], description: str, origin: str) -> str:
    """Return `name` if it is a key of `defined`, and otherwise raise `UserError`."""
    if not isinstance(name, str) or name not in defined:
        raise UserError(f"{origin}: unknown {description} '{name}'. {suggest_name(str(name), defined)}")
    return name


def _get_class[T](classes: Mapping[str, T], key: str, name: Any, origin: str) -> T:
    """Look up the vector kind or learner `name`, the value of the YAML's `key`, case-insensitively."""
    if (cls := classes.get(str(name).strip().lower())) is None:
        cause = f"{key} is '{name}', but that is not one of its values"
        raise UserError(f"{origin}: {cause}. {suggest_name(str(name), classes)}")
    return cls


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _describe_point(varying: Values) -> str:
    return " ".join(f"{key}={value}" for key, value in varying.items())


def _sort_by_dependency(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield each join after its parts, which a file that extends another can only append at the end."""
    pending = {entry[0]: entry for entry in entries}

    def visit_entry(name: str) -> Iterator[Entry]:
        if entry := pending.pop(name, None):
            for part in _to_list(to_mapping(entry[1], entry[2]).get("join")):
                yield from visit_entry(str(part))
            yield entry

    for name in list(pending):
        yield from visit_entry(name)


class ConfigReader:
    def __init__(self, path: Path, values: Values, task: Task) -> None:
        self._path, self._task = path, task
        self._values = normalise_keys(values, [*SECTIONS, *_list_keys(GeneralOptions)], str(path))
        self._front_ends: dict[str, FrontEndSpec] = {}
        self._extractors: dict[str, ExtractorSpec] = {}
        self._networks: dict[str, NetworkSpec] = {}
        self._vectors: dict[str, Vector] = {}
        self._points: dict[str, dict[str, str]] = {}  # by entry name, then by input name: the grid point's description
        self._not_in_final: set[str] = set()

    def read_config(self) -> Config:
        self._read_front_ends()
        extractor_keys = [*_list_keys(UbmOptions, ExtractorOptions), "import_from"]
        network_keys = [*_list_keys(NetworkOptions), "predicts", "members"]
        self._read_inputs("extractors", extractor_keys, self._build_extractor, self._extractors)
        self._read_inputs("networks", network_keys, self._build_network, self._networks)
        self._read_inputs("vectors", ["kind", *_list_keys(*_KINDS.values())], self._build_vector, self._vectors)
        systems = {entry[0]: self._build_system(*entry) for entry in self._iterate_entries("systems")}
        self._check_gates(systems)
        systems = dict(sorted(systems.items(), key=lambda item: bool(item[1].gates)))
        fusions = self._read_fusions(systems)
        for name in [*systems, *fusions]:
            if name in _RESERVED_NAMES or name.startswith(specs.BASELINE):
                raise UserError(f"{self._path}: the name '{name}' is reserved. Choose another.")
        return Config(
            general=_extract_options(GeneralOptions, self._values, str(self._path)),
            front_ends=self._front_ends,
            extractors=self._extractors,
            networks=self._networks,
            vectors=self._vectors,
            systems=systems,
            fusions=fusions,
            final=self._read_final(systems, fusions),
            left_out={},
        )

    def _iterate_entries(self, section: str) -> Iterator[Entry]:
        origin = f"{self._path}: {section}"
        for name, values in to_mapping(self._values.get(section), origin).items():
            if not re.fullmatch(r"\w[\w.+-]{0,63}", name):
                raise UserError(f"{origin}: '{name}' names a directory, so use up to 64 letters, digits and . _ + -")
            yield name, values, f"{origin}.{name}"

    def _read_front_ends(self) -> None:
        keys = [*_list_keys(FrontEndSource), "existing", *_list_keys(FrameOptions)]
        for name, values, origin in list(self._iterate_entries("front_ends")) or [("mfcc", None, str(self._path))]:
            values = normalise_keys(values, keys, origin)
            frames = _extract_options(FrameOptions, values, origin)
            front_end = None
            if not _extract_options(_EntryOptions, values, origin).existing:
                front_end = _extract_options(FrontEndSource, values, origin).read_front_end(self._path)
                if frames.first_coefficient >= front_end.mfcc.num_ceps:
                    raise UserError(f"{origin}: first_coefficient drops every cepstrum. Set it below num_ceps.")
            self._front_ends[name] = FrontEndSpec(front_end, frames)

    def _get_output_type(self, values: Values, origin: str) -> OutputType:
        predicts = _extract_options(_EntryOptions, values, origin).predicts
        return "class" if self._task == "classify" else "score" if predicts == "auto" else predicts

    def _read_inputs[T](
        self, section: str, keys: list[str], build_input: Callable[[Values, str, str], T], inputs: dict[str, T]
    ) -> None:
        """Add to `inputs` one input for each grid point of each entry of `section`, which accepts `keys`."""
        reserved = {entry[0].casefold() for other in INPUT_SECTIONS for entry in self._iterate_entries(other)}
        reserved |= {name.casefold() for points in self._points.values() for name in points}
        for name, values, origin in _sort_by_dependency(self._iterate_entries(section)):
            if name in self._points or name.startswith(specs.BASELINE):
                raise UserError(f"{origin}: the name '{name}' is taken. Choose another.")
            values = normalise_keys(values, ["front_end", *keys], origin)
            if "join" in values:  # a list, but not a grid axis
                values["join"] = tuple(_to_list(values["join"]))
            self._points[name] = {}
            for point, varying in expand_grid(values, origin):
                front_end = point.get("front_end") or next(iter(self._front_ends))
                _check_reference(front_end, self._front_ends, "front end", origin)
                # A directory name such as `sweep-64-80`. A path contributes only its base name, so names can collide.
                stem = "-".join([name, *(Path(str(value)).name for value in varying.values())])
                input_name = conf_files.reserve_unique_name(stem, reserved) if varying else name
                inputs[input_name] = build_input(point, front_end, origin)
                self._points[name][input_name] = _describe_point(varying)

    def _resolve_path(self, name: str) -> str:
        return str(conf_files.find_file(name, self._path))

    def _build_extractor(self, values: Values, front_end: str, origin: str) -> ExtractorSpec:
        directory = _extract_options(_EntryOptions, values, origin).import_from
        ubm, options = _extract_options(UbmOptions, values, origin), _extract_options(ExtractorOptions, values, origin)
        return ExtractorSpec(front_end, ubm, options, directory and self._resolve_path(directory))

    def _build_network(self, values: Values, front_end: str, origin: str) -> NetworkSpec:
        from_folds = _extract_options(_EntryOptions, values, origin).members == "folds"
        options = _extract_options(NetworkOptions, values, origin)
        return NetworkSpec(front_end, options, self._get_output_type(values, origin), from_folds)

    def _build_vector(self, values: Values, front_end: str, origin: str) -> Vector:
        explicit = _get_class(_KINDS, "kind", values.get("kind") or DEFAULT_VECTOR_KIND, origin)
        implied = [cls for cls in _KINDS.values() if values.get(cls.implied_by)]
        # An entry that extends another may imply several kinds. A table or a join then overrides an audio kind.
        cls = min(implied, key=lambda cls: cls.reads_features, default=explicit)
        vector = _extract_options(cls, {**values, "front_end": front_end if cls.reads_features else None}, origin)
        for part in vector.parts:
            _check_reference(part, self._vectors, "vectors", origin)
        return vector.with_paths(self._resolve_path)

    def _build_system(self, system: str, values: Any, origin: str) -> specs.SystemSpec:
        vector_keys = ["learner", *_list_keys(specs.VectorInputOptions), "predicts", *_list_keys(*_LEARNERS.values())]
        pooling_keys = _list_keys(specs.PoolingOptions)
        values = normalise_keys(values, ["input", "parts", "in_final", *vector_keys, *pooling_keys], origin)
        if not _extract_options(_EntryOptions, {"in_final": values.pop("in_final", None)}, origin).in_final:
            self._not_in_final.add(system)
        parts = tuple(map(str, _to_list(values.pop("parts", None))))
        if not values.get("input"):
            raise UserError(f"{origin}: give it an `input`. {suggest_name('', self._points)}")
        points = [
            (_check_reference(point.pop("input"), self._points, "input", origin), point, varying)
            for point, varying in expand_grid(values, origin)
        ]
        check_grid_size(sum(len(self._points[entry]) for entry, _, _ in points), f"{origin}, with its input")

        pooling_candidates, vector_candidates, output_types = [], [], set()
        for entry, point, varying in points:
            for name, input_description in self._points[entry].items():
                description = f"{input_description} {_describe_point(varying)}".strip()
                if name in self._networks:
                    normalise_keys(point, pooling_keys, f"{origin}, which reads a network")
                    pooling_candidates.append(self._build_pooling_candidate(name, description, point, origin))
                    output_types.add(self._networks[name].predicts)
                else:
                    normalise_keys(point, vector_keys, f"{origin}, which reads vectors")
                    vector_candidates.append(self._build_vector_candidate(name, description, point, origin))
                    output_types.add(self._get_output_type(point, origin))
        if pooling_candidates and vector_candidates:
            raise UserError(f"{origin} reads both networks and vectors. Make it two systems.")
        if len(output_types) > 1:
            raise UserError(f"{origin}: its candidates have different output types. Give `predicts` one value.")
        if pooling_candidates:
            return specs.PooledSystemSpec(output_types.pop(), parts, tuple(pooling_candidates))
        return specs.VectorSystemSpec(output_types.pop(), parts, tuple(vector_candidates))

    def _build_pooling_candidate(self, name: str, description: str, point: Values, origin: str) -> PoolingCandidate:
        pooling = _extract_options(specs.PoolingOptions, point, origin)
        if (pooling.pooling == "attention") != bool(self._networks[name].options.attention_chunks):
            raise UserError(f"{origin}: `pooling: attention` and the network's attention_chunks require each other.")
        return PoolingCandidate(name, description, pooling)

    def _build_vector_candidate(self, name: str, description: str, point: Values, origin: str) -> VectorCandidate:
        """Build a candidate on the input `name`. Ignore other learners' options, so a grid can span learners."""
        learner_class = _get_class(_LEARNERS, "learner", point.get("learner") or DEFAULT_LEARNER, origin)
        learner = _extract_options(learner_class, point, origin)
        use = _extract_options(specs.VectorInputOptions, point, origin)
        if use.windows and name not in self._extractors:
            raise UserError(f"{origin}: only i-vectors have windows. Remove `windows`.")
        if use.relevance and (learner.pca or not learner.standardise):
            raise UserError(f"{origin}: relevance weights standardised columns. Remove pca, and set standardise: true.")
        return VectorCandidate(name, description, learner, use)

    def _check_gates(self, systems: Mapping[str, specs.SystemSpec]) -> None:
        for name, system in systems.items():
            origin = f"{self._path}: systems.{name}"
            for gate_name in system.gates:
                gate = systems[_check_reference(gate_name, systems, "gate", origin)]
                has_valid_types = (gate.predicts, system.predicts) == ("presence", "score")
                if gate.gates or (self._task == "regress" and not has_valid_types):
                    raise UserError(f"{origin}: a gate needs `predicts: presence`, and a system that predicts scores.")

    def _read_fusions(self, systems: Mapping[str, specs.SystemSpec]) -> dict[str, dict[str, float]]:
        fusions = {}
        for name, members, origin in self._iterate_entries("fusions"):
            names = list(members) if isinstance(members, dict) else _to_list(members)
            weights = {_check_reference(member, systems, "system", origin): 1.0 for member in names}
            if isinstance(members, dict):
                weights = {member: parse_number(str(weight)) or 0.0 for member, weight in members.items()}
            if name in systems or not weights or min(weights.values()) <= 0:
                raise UserError(f"{origin}: give it a unique name and a list of systems, or their positive weights.")
            if len({systems[member].predicts == "presence" for member in weights}) > 1:
                raise UserError(f"{origin}: presence can't be averaged with scores or classes. Remove that member.")
            fusions[name] = {member: weight / sum(weights.values()) for member, weight in weights.items()}
        return fusions

    def _read_final(self, systems: Mapping[str, specs.SystemSpec], fusions: Mapping[str, Any]) -> specs.FinalSpec:
        origin, value = f"{self._path}: final", self._values.get("final")
        eligible = {name: None for name, system in systems.items() if system.predicts != "presence"}
        eligible |= {name: None for name, members in fusions.items() if members.keys() <= eligible.keys()}
        if not eligible:
            raise UserError(f"{self._path}: no system predicts the rating. Add one under `systems`.")
        rules = normalise_keys(value, ["best_of", "stack"], origin) if isinstance(value, dict) else {"best_of": value}
        if len(rules) != 1:
            raise UserError(f"{origin}: give either `best_of` or `stack`.")
        names = [name for name in _to_list(*rules.values()) if name != "all" or name in eligible]
        members = [_check_reference(name, eligible, "system", origin) for name in names]
        members = members or [name for name in eligible if name not in self._not_in_final]
        return specs.FinalSpec("stack" if "stack" in rules else "best_of", tuple(members or eligible))
