"""EM as a build target: the same accumulate, `+` and update operations, in one job or across a job array."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import iadd
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from voxmood.errors import UserError
from voxmood.jobs.job_array import job, record_note, report_checkpoint, report_progress
from voxmood.jobs.targets import BuildTarget, Task
from voxmood.runtime import Mapper, create_thread_map
from voxmood.storage import serialization
from voxmood.storage.files import write_text

SHARDS_PER_PARTITION = 4
MAX_IN_MEMORY_BYTES = 1_000_000_000  # one job loads data up to this size; larger data is streamed in each iteration


@dataclass
class _EmState[Model]:
    model: Model
    objectives: list[float]  # one for each iteration so far


class EmTarget(BuildTarget):
    """Base class for models trained by EM. All training data is read through `read_batches`."""

    model_type: ClassVar[Any]  # the return type of `initialise_model` and `update_model`
    statistics_type: ClassVar[Any]  # the return type of the accumulator
    iterations: int

    def estimate_data_bytes(self) -> int:
        raise NotImplementedError

    def read_batches(self, shard: int, shard_count: int, mapper: Mapper) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def initialise_model(self, batches: list[np.ndarray], mapper: Mapper) -> Any:
        raise NotImplementedError

    def create_accumulator(self, model: Any, mapper: Mapper) -> Callable[[np.ndarray], Any]:
        """Return the E-step under `model`: a function from one batch to statistics that support `+=`."""
        raise NotImplementedError

    def update_model(self, model: Any, statistics: Any, mapper: Mapper) -> Any:
        raise NotImplementedError

    def save_model(self, model: Any) -> None:
        raise NotImplementedError

    @cached_property
    def _partition_count(self) -> int:
        return math.ceil(self.estimate_data_bytes() / MAX_IN_MEMORY_BYTES)

    def list_rounds(self, job_count: int) -> list[list[Task]]:
        if self._partition_count <= 1:
            return [[Task("all iterations", self._train_in_memory)]]
        rounds: list[list[Task]] = [[Task("initialisation from a sample", self._initialise_from_sample)]]
        count = SHARDS_PER_PARTITION * self._partition_count  # not `job_count`, which would change the rounding
        for iteration in range(self.iterations):
            title, accumulate = f"iteration {iteration + 1}", partial(self._accumulate_shard, iteration)
            tasks = [Task(f"{title}, shard {i + 1} of {count}", partial(accumulate, i, count)) for i in range(count)]
            rounds.append(tasks)
            rounds.append([Task(f"{title}, update", partial(self._update_from_shards, iteration, count))])
        return rounds

    def _train_in_memory(self) -> None:
        with create_thread_map(job.threads) as mapper:
            batches = list(self.read_batches(0, 1, mapper))
            is_resumed = self._state_path.exists()
            state = self._load_state() if is_resumed else _EmState(self.initialise_model(batches, mapper), [])
            for iteration in range(len(state.objectives), self.iterations):
                report_progress(iteration, self.iterations)
                statistics = _sum_statistics(mapper(self.create_accumulator(state.model, mapper), batches))
                state = self._apply_update(state, statistics, mapper)
        self._write_outputs(state)

    def _initialise_from_sample(self) -> None:
        with create_thread_map(job.threads) as mapper:
            model = self.initialise_model(self._read_sample(mapper), mapper)
        serialization.save_object(self._state_path, _EmState(model, []))

    def _read_sample(self, mapper: Mapper) -> list[np.ndarray]:
        """Read a strided subset of about half of MAX_IN_MEMORY_BYTES, which leaves memory for one copy."""
        return list(self.read_batches(0, 2 * self._partition_count, mapper))

    def _accumulate_shard(self, iteration: int, shard: int, shard_count: int) -> None:
        if len((state := self._load_state()).objectives) == iteration:
            with create_thread_map(job.threads) as mapper:
                batches = self.read_batches(shard, shard_count, mapper)
                statistics = _sum_statistics(mapper(self.create_accumulator(state.model, mapper), batches))
            serialization.save_object(self.work_directory / f"sums.{iteration}.{shard}of{shard_count}", statistics)

    def _update_from_shards(self, iteration: int, shard_count: int) -> None:
        paths = [self.work_directory / f"sums.{iteration}.{shard}of{shard_count}" for shard in range(shard_count)]
        if len((state := self._load_state()).objectives) == iteration:  # otherwise this update is already saved
            shard_statistics = (serialization.load_object(self.statistics_type | None, path) for path in paths)
            with create_thread_map(job.threads) as mapper:
                state = self._apply_update(state, _sum_statistics(filter(None, shard_statistics)), mapper)
        for path in paths:
            path.unlink(missing_ok=True)
        if iteration + 1 == self.iterations:
            self._write_outputs(state)

    @property
    def _state_path(self) -> Path:
        return self.work_directory / "state"

    def _load_state(self) -> _EmState:
        return serialization.load_object(_EmState[self.model_type], self._state_path)  # type: ignore[name-defined]

    def _apply_update(self, state: _EmState, statistics: Any, mapper: Mapper) -> _EmState:
        print(f"iteration {len(state.objectives) + 1}: objective per frame {statistics.objective:.6f}", flush=True)
        state = _EmState(self.update_model(state.model, statistics, mapper), [*state.objectives, statistics.objective])
        serialization.save_object(self._state_path, state)
        report_checkpoint()
        return state

    def _write_outputs(self, state: _EmState) -> None:
        lines = (f"{iteration} {objective:.6f}\n" for iteration, objective in enumerate(state.objectives, 1))
        write_text(self.staging_directory / "objective", "".join(lines))
        self.save_model(state.model)


def _sum_statistics(parts: Iterable[Any]) -> Any:
    """Return the sum of `parts`, or None for a shard with no usable data."""
    parts = iter(parts)
    return reduce(iadd, parts, next(parts, None))


def cap_to_data(requested: int, maximum: int, size_to_data: bool, option: str, data_description: str) -> int:
    """Return `requested` if it is at most `maximum`. Otherwise return `maximum` if `size_to_data`, or raise."""
    if requested <= maximum:
        return requested
    if not size_to_data or maximum < 1:
        remedy = f"Set it to {maximum} or less, or add data." if maximum >= 1 else "Add data."
        raise UserError(f"{option} is {requested}, but there are only {data_description}. {remedy}")
    record_note(f"{option} was reduced from {requested} to {maximum}: there are only {data_description}.")
    return maximum
