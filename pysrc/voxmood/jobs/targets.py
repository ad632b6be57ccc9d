"""Build targets, and the steps that build them.

A target's *tasks* write into a private work directory. When all are done, their files move into the target's
directory and the *stamp* is written last, so a directory with a matching stamp is complete. The stamp holds the
resolved options and the digests of the inputs and dependencies; never the job count.
"""

import filecmp
import importlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from voxmood import __version__
from voxmood.options import option
from voxmood.runtime import count_cores
from voxmood.storage.digests import compute_digest
from voxmood.storage.directories import PRIVATE_PREFIX, OwnedDirectory, list_staged_files
from voxmood.storage.files import read_json, write_bytes

STAMP_FILE = ".stamp.json"
MAX_LISTED_CHANGES = 3


class Task(NamedTuple):
    title: str
    run: Callable[[], None]  # idempotent


class Stamp(msgspec.Struct):
    digest: str  # empty once invalidated
    stage: int
    inputs: dict[str, Any] = msgspec.field(name="recipe")
    directory: str = msgspec.field(name="folder")  # empty unless scp tables point into it
    files: dict[str, int]  # sizes in bytes
    notes: list[str]


def read_stamp(directory: Path) -> Stamp | None:
    try:
        return msgspec.json.decode((directory / STAMP_FILE).read_bytes(), type=Stamp)
    except OSError, msgspec.MsgspecError:
        return None


class BuildTarget:
    """One output directory of a stage. Constructors must read no data: every job constructs all its step's targets."""

    stage: int
    directory: Path
    cost: float = 1.0  # relative, within a step: the most expensive tasks start first
    file_names: tuple[str, ...] = ()  # those known in advance, so that a conflict is reported before any work

    def describe_inputs(self) -> dict[str, Any]:
        """Return the options and input digests that determine the contents."""
        raise NotImplementedError

    def get_dependencies(self) -> dict[str, BuildTarget]:
        """Return the targets that this one reads, by their names in stale reasons."""
        return {}

    def list_rounds(self, job_count: int) -> list[list[Task]]:
        """Return the tasks by round. A round's tasks run in parallel, after the previous round has finished."""
        return [[Task("all files", self.build_files)]]

    def build_files(self) -> None:
        """Write the files of a single-task target into `staging_directory`."""
        raise NotImplementedError

    def merge_results(self) -> None:
        """Do any inexpensive work that follows the last round. It runs in the scheduler."""

    @property
    def members(self) -> Sequence[BuildTarget]:
        """The targets that are built by building this one."""
        return [self]

    def prepare_run(self) -> None:
        """Prepare a stale target at the start of a step. Work that a killed run did on the same inputs is kept."""
        self.discard_work(keep=self.work_directory)

    def prepare_rerun(self) -> None:
        """Prepare for a manual rerun of one job's tasks."""

    def list_cached_files(self) -> list[Path]:
        """Return the files that tasks wrote directly into the directory. The stamp records their sizes too."""
        return []

    def pin_inputs(self, inputs: dict[str, Any]) -> None:
        """Set `resolved_inputs` to its value at the start of the step."""
        self.resolved_inputs = inputs

    @cached_property
    def resolved_inputs(self) -> dict[str, Any]:
        """The inputs as the stamp stores them."""
        dependencies = {name: target.digest for name, target in self.get_dependencies().items()}
        inputs = {"voxmood version": __version__, **self.describe_inputs(), **dependencies}
        return msgspec.json.decode(msgspec.json.encode(inputs))

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.resolved_inputs)

    @property
    def owned_directory(self) -> OwnedDirectory:
        return OwnedDirectory(self.directory, "output")

    @property
    def work_directory(self) -> Path:
        """Holds intermediate files, from which a killed run resumes."""
        return self.directory / f"{PRIVATE_PREFIX}.work-{self.digest}"

    @property
    def staging_directory(self) -> Path:
        return self.work_directory / "out"

    def get_stale_reason(self) -> str | None:
        """Return why the target must be built, or None if it is up to date."""
        if (stamp := read_stamp(self.directory)) is None:
            return "not made yet"
        if stamp.digest != self.digest:
            changes = _list_changes(stamp.inputs, self.resolved_inputs) or ["a rerun was asked for"]
            omitted_count = len(changes[MAX_LISTED_CHANGES:])
            return ", ".join(changes[:MAX_LISTED_CHANGES]) + (f", and {omitted_count} more" if omitted_count else "")
        if stamp.directory and stamp.directory != str(self.directory.resolve()):
            return "the directory was moved"
        for name, size in stamp.files.items():
            if not (path := self.directory / name).is_file() or path.stat().st_size != size:
                return f"{name} is missing or damaged"
        return None

    def mark_stale(self) -> None:
        self._invalidate_stamp()
        self.discard_work()

    def _invalidate_stamp(self) -> None:
        if stamp := read_stamp(self.directory):
            write_bytes(self.directory / STAMP_FILE, msgspec.json.encode(msgspec.structs.replace(stamp, digest="")))

    def discard_work(self, keep: Path | None = None) -> None:
        for path in sorted(self.directory.glob(f"{PRIVATE_PREFIX}.work-*"), reverse=True):
            if path != keep:  # rename first: a kill during removal must not leave marker files without their results
                shutil.rmtree(path.rename(path.with_name(path.name + "~")), ignore_errors=True)

    def publish_files(self, notes: list[str]) -> None:
        """Replace the directory's files with the staged ones. It can be called again after a kill at any point."""
        if (stamp := read_stamp(self.work_directory)) is None:
            self.merge_results()
            sizes = {name: path.stat().st_size for name, path in list_staged_files(self.staging_directory).items()}
            sizes |= {str(path.relative_to(self.directory)): path.stat().st_size for path in self.list_cached_files()}
            location = str(self.directory.resolve()) if any(name.endswith(".scp") for name in sizes) else ""
            stamp = Stamp(self.digest, self.stage, self.resolved_inputs, location, sizes, notes)
            write_bytes(self.work_directory / STAMP_FILE, msgspec.json.format(msgspec.json.encode(stamp)))
        owned, files = self.owned_directory, list_staged_files(self.staging_directory)
        owned.check_replaceable(files)
        self._invalidate_stamp()
        owned.update_files(files, removed=owned.record.keys() - stamp.files.keys())
        (self.work_directory / STAMP_FILE).replace(self.directory / STAMP_FILE)
        self.discard_work()

    def restore_files(self) -> None:
        """After a manual rerun of some tasks, publish those of their files that are missing or differ."""
        if (stamp := read_stamp(self.directory)) and stamp.digest == self.digest:
            staged = list_staged_files(self.staging_directory)
            _, different, missing = filecmp.cmpfiles(self.staging_directory, self.directory, staged, shallow=False)
            files = {name: staged[name] for name in different + missing if name in stamp.files}
            self.owned_directory.update_files(files)
            self.discard_work()


class ExternalInput(BuildTarget):
    """An input that this step does not build, identified by the digest of the result of `describe`."""

    stage = 0

    def __init__(self, directory: Path, describe: Callable[[], object]) -> None:
        self.directory, self._describe = directory, describe

    def describe_inputs(self) -> dict[str, Any]:
        return {"contents": compute_digest(self._describe())}

    def get_stale_reason(self) -> str | None:
        return None


def list_transitive_dependencies(targets: Sequence[BuildTarget]) -> list[BuildTarget]:
    """Return the direct and indirect dependencies of `targets`, without `targets` themselves."""
    visited, stack = dict.fromkeys(targets), list(targets)
    while stack:
        unvisited = [target for target in stack.pop().get_dependencies().values() if target not in visited]
        visited |= dict.fromkeys(unvisited)
        stack += unvisited
    return list(visited)[len(targets) :]


def _list_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Describe each difference between two stamps' inputs, or only the version if that differs."""
    changes = []
    is_same_version = old.get("voxmood version") == new.get("voxmood version")
    for name in sorted(old.keys() | new.keys()) if is_same_version else ["voxmood version"]:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            changes += _list_changes(before, after)
        elif before != after:
            is_short = all(len(str(value)) < 20 for value in (before, after))
            changes.append(f"{name} changed" + (f" from {before} to {after}" if is_short else ""))
    return changes


@dataclass(frozen=True)
class JobOptions:
    nj: Annotated[int, option("the maximum number of parallel jobs (default: the local cores)", ge=1)] | None = None
    cmd: Annotated[str, option("the job launcher, such as utils/slurm.sh (default: set in cmd.sh)")] = ""
    force: Annotated[bool, option("redo the work even if it is up to date")] = False

    @property
    def job_count(self) -> int:
        return self.nj or count_cores()


class Step(msgspec.Struct, tag=True, tag_field="step", dict=True):
    """The resolved arguments of one call of a script in steps/. Jobs read it as JSON and construct its targets.

    The step's module in `commands/` defines `parse_step(name, argv)`, which returns one, and the type `AnyStep`.
    """

    job_options: JobOptions
    out: str  # the output directory, which also holds the step's logs

    @property
    def directory(self) -> Path:
        return Path(self.out)

    def get_targets(self) -> Sequence[BuildTarget]:
        """Return the targets to build. They may depend on each other."""
        raise NotImplementedError

    def validate_inputs(self) -> None:
        """Raise `UserError` for invalid input. Called first, before anything is written."""

    def begin_run(self) -> bool:
        """Return whether to print the stale reasons. Called once, under the step's lock and before any job."""
        return True

    def check_unchanged(self) -> None:
        """Raise `UserError` if the definition of the targets has changed. Called in each later process."""

    def finish_run(self) -> int:
        """Return the exit status. Called once, when every target is complete."""
        return 0


def read_step(module: str, path: Path) -> Step:
    return read_json(importlib.import_module(module).AnyStep, path)
