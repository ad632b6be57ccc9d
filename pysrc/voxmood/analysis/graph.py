"""The analysis graph: everything that is computed from one row's audio, in training, scoring and every command.

A *node* is an immutable set of options with a version and a typed result, and it may read other nodes. Equal nodes are
computed once for a row, and a recording is decoded once, at each sample rate, for all its rows.
"""

import types
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from voxmood.analysis.cache import AnalysisFailure, ResultCache
from voxmood.audio.recording import Recording, cut_segment, load_recording
from voxmood.data.bags import Unit, get_original_key
from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError
from voxmood.storage.digests import compute_digest

MAX_BATCH_SECONDS, MAX_BATCH_ROWS = 120, 64


class UnreadableError(UnusableError):
    """The row's audio could not be decoded."""


@dataclass(frozen=True)
class Node[Result]:
    """Subclasses are frozen dataclasses whose fields are their options. They define `compute` or `compute_batch`."""

    name: ClassVar[str]  # stored in model directories, with the version
    # Raise `version` with any change to the result. A stored model keeps the version that it was trained with, and is
    # rejected unless `older_versions` lists that one and `compute` honours `RowAnalysis.get_version`.
    version: ClassVar[int] = 1
    older_versions: ClassVar[tuple[int, ...]] = ()
    ignores_augmentation: ClassVar[bool] = False  # if so, an augmented row shares its original's cached result

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    @property
    def inputs(self) -> Sequence[Node]:
        """The nodes that `compute` may read, the one that needs audio first. They are part of the digest."""
        return ()

    @property
    def allows_overwrite(self) -> bool:
        """Whether silence may be cut in the decoded recording's own memory, before this node is computed."""
        return True

    @property
    def result_type(self) -> Any:
        """The class's type argument. The cache holds arrays, text, numbers, and dataclasses or tuples of them."""
        bases = [base for cls in type(self).__mro__ for base in types.get_original_bases(cls)]
        arguments = [argument for base in bases for argument in typing.get_args(base)]
        return next((argument for argument in arguments if not isinstance(argument, typing.TypeVar)), np.ndarray)

    def describe_options(self) -> object:
        """Return what determines the result, besides the row's audio, the version and the inputs."""
        return self

    def compute_digest(self) -> str:
        inputs = [node.compute_digest() for node in self.inputs]
        return compute_digest([self.name, self.version, self.describe_options(), inputs])

    def compute(self, analysis: RowAnalysis) -> Result:
        """Return one row's result, or raise `UnusableError`. `analysis[node]` gives the result of an input."""
        raise NotImplementedError

    def compute_batch(self, analyses: Sequence[RowAnalysis]) -> Iterator[Result | AnalysisFailure]:
        """Yield a result for each of the rows `analyses`. Override it where several rows at once are faster."""
        for analysis in analyses:
            try:
                yield self.compute(analysis)
            except UnusableError as error:
                yield AnalysisFailure(str(error), isinstance(error, UnreadableError))


@dataclass(frozen=True)
class Decoding(Node[Recording]):
    """A row's whole recording, as mono samples at `rate` Hz. The rows of one recording share the result."""

    name = "decoding"
    rate: int

    def compute(self, analysis: RowAnalysis) -> Recording:
        assert analysis.row.source
        try:
            return load_recording(analysis.row.source, self.rate, analysis.row.channel)
        except UnusableError as error:
            raise UnreadableError(str(error)) from None


def list_dependencies(nodes: Iterable[Node]) -> list[Node]:
    """Return `nodes` and all that they read, each after its inputs."""
    return list(dict.fromkeys(dependency for node in nodes for dependency in [*list_dependencies(node.inputs), node]))


def group_by_recording(rows: Mapping[str, Utterance]) -> list[dict[str, Utterance]]:
    groups: dict[object, dict[str, Utterance]] = defaultdict(dict)
    for key, row in rows.items():
        groups[row.source or key, row.channel][key] = row
    return list(groups.values())


@dataclass(eq=False)
class RowAnalysis:
    """One row's results. Each is taken from memory, else from the graph's cache, else computed."""

    graph: AnalysisGraph
    key: str
    row: Utterance
    recordings: dict[Node, Any]  # the results of `Decoding`, shared with the recording's other rows
    may_overwrite: bool = False  # no other row or node needs the recording's samples
    results: dict[Node, Any] = field(default_factory=dict)

    def __getitem__[Result](self, node: Node[Result]) -> Result:
        """Return the result of `node`, or raise its failure as an `UnusableError`."""
        if isinstance(result := self.get_result(node), AnalysisFailure):
            raise (UnreadableError if result.is_unreadable else UnusableError)(result.reason)
        return result

    def get_result[Result](self, node: Node[Result]) -> Result | AnalysisFailure:
        if isinstance(node, Decoding) and (self.row.problem or self.row.source is None):
            return AnalysisFailure(self.row.problem or "the row has no audio; add it to wav.scp", is_unreadable=True)
        results = self.recordings if isinstance(node, Decoding) else self.results
        if node not in results:
            if self.is_available(node):
                results[node] = self.graph.caches[node].load_result(self._get_cache_key(node))
            else:
                self.set_result(node, *node.compute_batch([self]))
        return results[node]

    def set_result(self, node: Node, result: object) -> None:
        (self.recordings if isinstance(node, Decoding) else self.results)[node] = result
        if cache := self.graph.caches.get(node):
            cache.store_result(
                self.key, result, is_provisional=isinstance(result, AnalysisFailure) and result.is_unreadable
            )

    def is_available(self, node: Node) -> bool:
        """Return whether the result of `node` is in memory or in the cache."""
        return node in self.results or self._get_cache_key(node) in self.graph.caches.get(node, ())

    def get_version(self, node: Node) -> int:
        return self.graph.versions.get(node.name, node.version)

    def get_segment(self, rate: int) -> np.ndarray:
        """Return a view of the samples from the row's start to its end, at `rate` Hz."""
        return cut_segment(self[Decoding(rate)], self.row.start, self.row.end)

    def _get_cache_key(self, node: Node) -> str:
        return get_original_key(self.key) if self.row.degradation and node.ignores_augmentation else self.key


@dataclass(eq=False)
class AnalysisGraph:
    nodes: Sequence[Node]  # those whose results are requested
    device: str = "cpu"
    versions: Mapping[str, int] = field(default_factory=dict)  # a stored model's, by node name; else the current ones
    caches: Mapping[Node, ResultCache] = field(default_factory=dict)

    def analyse_rows(
        self,
        rows: Mapping[str, Utterance],
        is_needed: Callable[[str, Node], bool] = lambda key, node: True,
        recordings: dict[Node, Any] | None = None,
    ) -> Iterator[RowAnalysis]:
        """Yield the analysis of each of `rows`, grouped by recording, with the nodes for which `is_needed` holds.

        `recordings` is `RowAnalysis.recordings` where `rows` all lie in a recording that is decoded already.
        """
        batch: dict[RowAnalysis, list[Node]] = {}
        batch_seconds = 0.0
        allows_overwrite = all(node.allows_overwrite for node in list_dependencies(self.nodes))
        for group in group_by_recording(rows):
            decoded = {} if recordings is None else recordings
            may_overwrite = allows_overwrite and len(group) == 1 and recordings is None
            for number, (key, row) in enumerate(group.items(), 1):
                analysis = RowAnalysis(self, key, row, decoded, may_overwrite)
                batch[analysis] = [n for n in self._order if is_needed(key, n) and not analysis.is_available(n)]
                batch_seconds += self._prefetch_audio(analysis, batch[analysis]) / len(group)
                # A batch ends with a segmented recording, which may be long, so that two are never held at once.
                if batch_seconds >= MAX_BATCH_SECONDS or len(batch) == MAX_BATCH_ROWS or number == len(group) > 1:
                    yield from self._compute_batch(batch)
                    batch, batch_seconds = {}, 0.0
        yield from self._compute_batch(batch)

    def analyse_units(
        self,
        rows: Mapping[str, Utterance],
        units: Sequence[Unit],
        is_needed: Callable[[str, Node], bool] = lambda key, node: True,
    ) -> Iterator[tuple[Unit, dict[str, RowAnalysis]]]:
        """Yield each of `units` with its rows' analyses by key, as soon as its last row is analysed."""
        units_by_row = {key: unit for unit in units for key in unit.utterances}
        analyses: dict[str, dict[str, RowAnalysis]] = defaultdict(dict)
        for analysis in self.analyse_rows({key: rows[key] for key in units_by_row}, is_needed):
            unit = units_by_row[analysis.key]
            analyses[unit.key][analysis.key] = analysis
            if len(analyses[unit.key]) == len(unit.utterances):
                yield unit, analyses.pop(unit.key)

    @cached_property
    def _order(self) -> list[Node]:
        return [node for node in list_dependencies(self.nodes) if node in self.nodes]

    def _prefetch_audio(self, analysis: RowAnalysis, nodes: Sequence[Node]) -> float:
        """Decode the recording if one of `nodes` will read it, and return its seconds, which size the batch."""
        for node in nodes:
            if isinstance(node, Decoding):
                recording = analysis.get_result(node)
                return recording.seconds if isinstance(recording, Recording) else 0.0
            if seconds := self._prefetch_audio(analysis, [n for n in node.inputs if not analysis.is_available(n)]):
                return seconds
        return 0.0

    def _compute_batch(self, batch: Mapping[RowAnalysis, list[Node]]) -> list[RowAnalysis]:
        """Compute each row's listed nodes, then free its samples and other intermediate results."""
        for node in self._order:
            if pending := [row for row, nodes in batch.items() if node in nodes and not row.is_available(node)]:
                for analysis, result in zip(pending, node.compute_batch(pending), strict=True):
                    analysis.set_result(node, result)
        for analysis in batch:
            analysis.results = {node: result for node, result in analysis.results.items() if node in self.nodes}
            analysis.recordings = {}
        return list(batch)
