"""Targets that cache a node of the analysis graph for every row: in stages 1 and 5, and in per-recording commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from voxmood import __version__
from voxmood.analysis.cache import AnalysisFailure, RowSet
from voxmood.analysis.front_end import Analyser
from voxmood.analysis.graph import AnalysisGraph, Node, RowAnalysis, group_by_recording
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, format_path
from voxmood.jobs.sharding import Batch, ShardedTarget, Tables
from voxmood.jobs.targets import BuildTarget
from voxmood.storage.digests import compute_digest, digest_bytes


@dataclass(eq=False)
class NodeTarget[Result](ShardedTarget[Result]):
    """analysis.scp lists the first array of each row's result, if the results have arrays."""

    directory: Path
    node: Node[Result]
    row_set: RowSet
    _: KW_ONLY
    stage: int = 0
    keys: Sequence[str] | None = None  # None: every row
    inputs: dict[str, BuildTarget] = field(default_factory=dict)  # the targets that cache the node's inputs

    @property
    def result_type(self) -> Any:
        return self.node.result_type

    @cached_property
    def _row_digests(self) -> dict[str, str]:
        return self.row_set.digests if self.keys is None else {key: self.row_set.digests[key] for key in self.keys}

    def describe_inputs(self) -> dict[str, Any]:
        return {"the audio": compute_digest(self._row_digests), "the analysis": self.node.compute_digest()}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        return self.inputs

    def compute_digests(self) -> dict[str, str]:
        prefix = __version__ + self.node.compute_digest()
        return {key: digest_bytes((prefix + row_digest).encode()) for key, row_digest in self._row_digests.items()}

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        return batch_rows(self.row_set.rows, missing_keys)

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        return analyse_batches([self], batches)

    def make_tables(self) -> Tables:
        self.get_pin()  # raises if the results are from different revisions
        table = {key: specifiers[0] for key in self.cache.digests if (specifiers := self.cache.get_specifiers(key))}
        return {"analysis.scp": table} if table else {}

    def get_pin(self) -> str:
        """Return the identifier of the pretrained weights that computed the results, if there are any."""
        if not isinstance(node := self.node, Analyser):
            return ""
        if len(pins := {node.get_pin(result) for result in self.load_summaries()[0].values()}) > 1:
            raise UserError(
                f"the recordings in {format_path(self.directory)} were analysed by different revisions of the encoder. "
                "Set its `revision`, or rerun with --stage 5."
            )
        return next(iter(pins), "")


def batch_rows(rows: Mapping[str, Utterance], keys: set[str]) -> list[Batch]:
    """Return `keys` with a batch for each recording, in the order of `rows`."""
    return [list(group) for group in group_by_recording({key: row for key, row in rows.items() if key in keys})]


def analyse_batches(targets: Sequence[NodeTarget], batches: Sequence[Batch]) -> Iterator[RowAnalysis]:
    """Compute what the caches of `targets` lack for the rows of `batches`."""
    caches = {target.node: target.cache for target in targets}
    rows = {key: targets[0].row_set.rows[key] for batch in batches for key in batch}
    return AnalysisGraph(list(caches), caches=caches).analyse_rows(rows, lambda key, node: caches[node].is_missing(key))


def check_readable(analysis: RowAnalysis, has_features: Callable[[str], bool]) -> None:
    """Raise `UserError` if a row that `has_features` now fails to decode. It would otherwise be silently dropped."""
    for result in analysis.results.values():
        if isinstance(result, AnalysisFailure) and result.is_unreadable and has_features(analysis.key):
            remedy = "Restore it and rerun, or rerun with --stage 1 to exclude it."
            raise UserError(f"{analysis.row.origin}: its audio can no longer be read: {result.reason}. {remedy}")
