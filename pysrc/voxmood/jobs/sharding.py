"""The sharded target: a result for each row or unit, computed by a job array and cached by digest.

Only the keys that have no result in the cache are divided into shards. The Kaldi tables that a target publishes point
into its cache, so nothing is copied.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from voxmood.analysis.cache import AnalysisFailure, ResultCache
from voxmood.data.bags import Unit, find_connected_components, find_duplicate_pairs
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, format_path
from voxmood.formats.kaldi.tables import write_table
from voxmood.jobs.job_array import report_checkpoint, report_progress
from voxmood.jobs.targets import BuildTarget, Task, read_stamp
from voxmood.storage.directories import PRIVATE_PREFIX
from voxmood.storage.files import read_json, write_json

FAILED = "failed"  # a table of the keys that have no entry, each with its reason

Tables = dict[str, dict[str, str]]  # by file name
Batch = list[str]  # keys that one task computes together, such as the rows of one recording


class ShardedTarget[Result](BuildTarget):
    shards_per_job: ClassVar[int] = 8  # several, to balance the load

    @property
    def result_type(self) -> Any:
        raise NotImplementedError

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of all that determines each key's result. The dependencies are complete by now."""
        raise NotImplementedError

    def make_batches(self, missing_keys: set[str]) -> list[Batch]:
        raise NotImplementedError

    def compute_results(self, batches: Sequence[Batch]) -> Iterator[object]:
        """Store the missing results of `batches` in the cache. Yield after each key, to report progress."""
        raise NotImplementedError

    def make_tables(self) -> Tables:
        """Return the tables to publish, from the complete cache. Other files may go into `staging_directory`."""
        return {}

    @property
    def members(self) -> Sequence[ShardedTarget]:
        return [self]

    @cached_property
    def cache(self) -> ResultCache[Result]:
        return ResultCache(self.directory / f"{PRIVATE_PREFIX}.cache", self.result_type)

    def load_summaries(self) -> tuple[dict[str, Result], dict[str, str]]:
        """Return the results without their arrays' values, and the reasons of the failures, each by key."""
        results, failures = {}, {}
        for key in sorted(self.cache.digests):
            if isinstance(result := self.cache.load_result(key, with_arrays=False), AnalysisFailure):
                failures[key] = " ".join(result.reason.split())
            else:
                results[key] = result
        return results, failures

    def prepare_run(self) -> None:
        self._plan_file.unlink(missing_ok=True)
        for target in (self, *self.members):
            target.discard_work()

    def prepare_rerun(self) -> None:
        for member in self.members:
            member._discard_damaged_segments()
            if not (member.cache.directory / "keys.json").exists():
                self._plan_file.unlink(missing_ok=True)

    def mark_stale(self) -> None:
        super().mark_stale()
        shutil.rmtree(self.cache.directory, ignore_errors=True)

    def list_rounds(self, job_count: int) -> list[list[Task]]:
        shards = self._load_plan(job_count)
        tasks = [Task(f"shard {i + 1} of {len(shards)}", partial(self._run_shard, i)) for i in range(len(shards))]
        return [tasks] if tasks else []

    def merge_results(self) -> None:
        if self._find_missing_keys():
            raise UserError(f"results are missing from {format_path(self.cache.directory)}. Run the step again.")
        self.cache.compact_segments()
        for name, table in self.make_tables().items():
            write_table(self.staging_directory / name, table)

    def list_cached_files(self) -> list[Path]:
        return [self.cache.directory / "keys.json", *self.cache.list_segment_files()]

    def restore_files(self) -> None:
        if not self.get_stale_reason():
            self.discard_work()
        elif not any(member._find_missing_keys() for member in self.members):
            self.publish_files([])

    def _find_missing_keys(self) -> list[str]:
        self.cache.reload_index()
        return [key for key in self.cache.digests if key not in self.cache]

    def _discard_damaged_segments(self) -> None:
        """Delete each segment file whose size has changed since it was published."""
        sizes = stamp.files if (stamp := read_stamp(self.directory)) else {}
        for path in self.cache.list_segment_files():
            if sizes.get(str(path.relative_to(self.directory))) not in (None, path.stat().st_size):
                path.unlink()

    @property
    def _plan_file(self) -> Path:
        return self.directory / f"{PRIVATE_PREFIX}.cache" / "shards.json"

    def _load_plan(self, job_count: int) -> list[list[Batch]]:
        """Return each shard's batches. The scheduler writes them once, so that all processes of a step agree."""
        if self._plan[0] != self.digest:
            stale = [member for member in self.members if member.get_stale_reason()]
            for member in stale:
                member._invalidate_stamp()
                member._discard_damaged_segments()
                member.cache.assign_digests(member.compute_digests())
            batches = self.make_batches({key for member in stale for key in member._find_missing_keys()})
            count = min(len(batches), self.shards_per_job * job_count)
            shards = [batches[len(batches) * i // count : len(batches) * (i + 1) // count] for i in range(count)]
            self._plan = self.digest, shards
            write_json(self._plan_file, self._plan)
        return self._plan[1]

    @cached_property
    def _plan(self) -> tuple[str, list[list[Batch]]]:
        """The target's digest at planning time, and the shards."""
        # The plan and keys.json keep their names between runs. Listing a directory makes an NFS client revalidate them.
        for target in (self, *self.members):
            list(target._plan_file.parent.glob("*"))
        return read_json(tuple[str, list[list[Batch]]], self._plan_file) if self._plan_file.exists() else ("", [])

    def _run_shard(self, index: int) -> None:
        batches = self._plan[1][index]
        caches, key_count = [member.cache for member in self.members], sum(map(len, batches))
        with ExitStack() as segments:
            for cache in caches:
                segments.enter_context(cache.open_segment(str(index + 1)))
            for done_count, _ in enumerate(self.compute_results(batches), 1):
                report_progress(min(done_count, key_count), key_count)
                if any(cache.has_stored for cache in caches):
                    report_checkpoint()


class TargetGroup(ShardedTarget):
    """Sharded targets whose caches are filled by the same tasks, so that each recording is decoded once for all.

    The group has no results or stamp. Its directory holds only the plan.
    """

    targets: Sequence[ShardedTarget]  # in dependency order

    @property
    def members(self) -> Sequence[ShardedTarget]:
        return self.targets

    def describe_inputs(self) -> dict[str, Any]:
        return {str(member.directory): member.resolved_inputs for member in self.members}

    def pin_inputs(self, inputs: dict[str, Any]) -> None:
        super().pin_inputs(inputs)
        for member in self.members:
            member.pin_inputs(inputs[str(member.directory)])

    def get_dependencies(self) -> dict[str, BuildTarget]:
        targets = (target for member in self.members for target in member.get_dependencies().values())
        return {str(target.directory): target for target in targets if target not in self.members}

    def get_stale_reason(self) -> str | None:
        return next(filter(None, (member.get_stale_reason() for member in self.members)), None)

    def mark_stale(self) -> None:
        for member in self.members:
            member.mark_stale()

    def publish_files(self, notes: list[str]) -> None:
        for member in self.members:
            if member.get_stale_reason():
                member.publish_files(notes)
        self.discard_work()


def batch_units(rows: Mapping[str, Utterance], units: Sequence[Unit]) -> list[Batch]:
    """Return the keys of `units`, with those that share a recording in one batch."""
    sources = ((unit.key, rows[key].source or key) for unit in units for key in unit.utterances)
    components = find_connected_components((unit.key for unit in units), find_duplicate_pairs(sources))
    batches = defaultdict(list)
    for key, representative in components.items():
        batches[representative].append(key)
    return list(batches.values())


def batch_by_size(sizes: Mapping[str, int], min_size: int) -> list[Batch]:
    """Divide the keys of `sizes`, in order, into batches of at least `min_size`.

    Rounding in a matrix product depends on its batch, so batches must not depend on the job count or on a restart.
    """
    batches: list[Batch] = []
    size = min_size
    for key, key_size in sizes.items():
        if size >= min_size:
            batches.append([])
            size = 0
        batches[-1].append(key)
        size += key_size
    return batches
