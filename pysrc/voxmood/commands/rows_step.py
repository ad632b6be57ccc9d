"""The base class of the steps that read any INPUT and write tables into OUT, and their exit statuses."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from voxmood.analysis.cache import RowSet
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, format_path, print_message
from voxmood.jobs.sharding import ShardedTarget
from voxmood.jobs.targets import BuildTarget, Step
from voxmood.storage.directories import PRIVATE_PREFIX, OwnedDirectory, get_digest_cache
from voxmood.storage.files import read_json, write_json

EXIT_SOME_SUCCEEDED, EXIT_NONE_SUCCEEDED = 3, 4


class RowsStep(Step):
    source: str

    writer: ClassVar[str]  # the name of its ownership record in OUT
    tables: ClassVar[tuple[str, ...]]  # the files that it always writes

    def read_rows(self) -> dict[str, Utterance]:
        raise NotImplementedError

    @cached_property
    def target(self) -> ShardedTarget:
        """The target that caches the rows' results in `private_directory`."""
        raise NotImplementedError

    @property
    def owned_directory(self) -> OwnedDirectory:
        return OwnedDirectory(self.directory, self.writer)

    @property
    def private_directory(self) -> Path:
        return self.directory / PRIVATE_PREFIX / self.writer

    @cached_property
    def rows(self) -> dict[str, Utterance]:
        """The input. Only the step's first process parses it; later ones read the copy that `begin_run` saved."""
        return read_json(dict[str, Utterance], self.private_directory / "rows.json")

    @cached_property
    def row_set(self) -> RowSet:
        return RowSet(self.rows, get_digest_cache(self.directory))

    def get_targets(self) -> list[BuildTarget]:
        return [self.target]

    def validate_inputs(self) -> None:
        self.owned_directory.check_conflicts(self.tables)
        source = Path(self.source)
        if source.resolve() in ((self.directory / name).resolve() for name in self.owned_directory.record):
            raise UserError(f"{format_path(source)} is the input, and this step would replace it. Give another OUT.")
        if (self.directory / "experiment.json").exists():
            raise UserError(f"{format_path(self.directory)} already holds experiment.json. Give another OUT.")
        self.rows = self.read_rows()  # an invalid input is rejected before OUT is created

    def begin_run(self) -> bool:
        write_json(self.private_directory / "rows.json", self.rows)
        return False


def get_exit_status(success_count: int, row_count: int) -> int:
    return 0 if success_count == row_count else EXIT_SOME_SUCCEEDED if success_count else EXIT_NONE_SUCCEEDED


def report_statuses(statuses: Collection[str], success_statuses: Collection[str], verb: str) -> int:
    """Print the number of rows that succeeded and the commonest reasons for failure. Return the exit status."""
    reasons = Counter(status.split(";")[0] for status in statuses if status not in success_statuses)
    success_count = len(statuses) - reasons.total()
    print_message(f"{verb} {success_count} of {len(statuses)} inputs.")
    for reason, count in reasons.most_common(8):
        print_message(f"  {count} not: {reason}")
    return get_exit_status(success_count, len(statuses))
