"""A job array's directory, and the functions through which a task reports to its job.

    step.json      the step's resolved arguments
    tasks.json     the tasks, most expensive first, and the scheduler's state
    job.sh         the script that the launcher runs
    claim.I        a link to the number of the job that claimed task I; renamed to dropped.I if the job releases it
    progress.J     the fraction of its current task that job J has done
    checkpoint     a task has saved work to resume from
    error          a task's error message
    status         the launcher's exit status
    next           the scheduler's line for the next array, if there is one
    closed         the scheduler has finished with the array; a job that starts now is a manual rerun

This module must not import NumPy: a job reads its array to set the thread count before NumPy loads.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

import voxmood
from voxmood.errors import format_path
from voxmood.storage.digests import compute_digest
from voxmood.storage.directories import OwnedDirectory
from voxmood.storage.files import read_json, write_text

_ALLOCATION_VARIABLES = ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID")  # of Slurm, Grid Engine and PBS


class ListedTask(msgspec.Struct):
    title: str
    target_directory: str
    round_index: int  # into `BuildTarget.list_rounds`
    index: int  # within the round
    marker_file: str  # exists once the task is done, and holds its notes

    @property
    def is_done(self) -> bool:
        return os.path.exists(self.marker_file)


class TaskList(msgspec.Struct):
    tasks: list[ListedTask]
    job_count: int  # in this array
    max_job_count: int  # the argument of `BuildTarget.list_rounds`
    pending: dict[str, dict[str, Any]]  # the `resolved_inputs` of each unfinished target, by directory
    notes: list[str]  # of the targets finished so far
    previous_done_count: int  # tasks of this round that previous launches finished
    scheduler_allocation: str  # `get_allocation_id` in the scheduler's process


def get_allocation_id() -> str:
    """Return the id of the cluster job that this process runs in, or an empty string."""
    return next(filter(None, map(os.environ.get, _ALLOCATION_VARIABLES)), "")


class JobArray:
    """`directory` is .voxmood/jobs/STEP/RUN-NUMBER in the step's directory."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.script, self.closed = directory, directory / "job.sh", directory / "closed"
        self.step_file, self.task_file = directory / "step.json", directory / "tasks.json"
        self.checkpoint, self.error = directory / "checkpoint", directory / "error"

    @cached_property
    def task_list(self) -> TaskList:
        return read_json(TaskList, self.task_file)

    @property
    def launcher_status(self) -> int | None:
        """None while the launcher runs."""
        with suppress(FileNotFoundError):
            if (text := (self.directory / "status").read_text()).endswith("\n"):
                return int(text)
        return None

    def claim_task(self, index: int, job_number: str) -> bool:
        """Return whether the job `job_number` may run the task. A job that the cluster restarts keeps its claims."""
        try:
            (self.directory / f"claim.{index}").symlink_to(job_number)  # atomic, on NFS too
        except FileExistsError:
            return self._read_link(f"claim.{index}") == job_number
        return True

    def release_task(self, index: int) -> None:
        (self.directory / f"claim.{index}").replace(self.directory / f"dropped.{index}")

    def get_task_owner(self, index: int) -> str | None:
        """Return the number of the last job that claimed the task."""
        return self._read_link(f"claim.{index}") or self._read_link(f"dropped.{index}")

    def _read_link(self, name: str) -> str | None:
        with suppress(OSError):
            return os.readlink(self.directory / name)
        return None

    def get_done_fraction(self) -> float:
        done_count = float(sum(task.is_done for task in self.task_list.tasks))
        for path in self.directory.glob("progress.*"):
            with suppress(OSError, ValueError):
                done_count += float(path.read_text())
        return min(done_count / len(self.task_list.tasks), 1)

    def write_script(self) -> None:
        """Write job.sh. It sets the working directory and interpreter, since cluster jobs get a bare environment."""
        python = shlex.join([sys.executable, "-P", "-X", "utf8"])
        write_text(
            self.script,
            "# usage: bash job.sh MODULE JOB. Runs tasks of tasks.json; in a closed array, those that JOB claimed.\n"
            f"cd {shlex.quote(os.getcwd())} || exit 1\n"
            f"export PYTHONPATH={shlex.quote(str(Path(voxmood.__file__).parents[1]))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
            "# Keep freed blocks in the process: faulting their pages in again costs more than the arithmetic.\n"
            "export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=134217728\n"
            f'exec {python} -m voxmood.jobs.worker {shlex.quote(str(self.directory))} "$@"\n',
        )


@dataclass
class _JobContext:
    threads: int = 1
    progress_file: Path | None = None  # None outside a job, like `checkpoint_file`
    checkpoint_file: Path | None = None
    last_report_time: float = 0.0
    notes: list[str] = field(default_factory=list)


job = _JobContext()


def record_note(text: str) -> None:
    """Record an automatic decision, which is shown on the console and in the report."""
    if text not in job.notes:
        job.notes.append(text)
        print(f"note: {text}")


def report_progress(done: float, total: float) -> None:
    if job.progress_file and time.monotonic() - job.last_report_time > 1:
        job.last_report_time = time.monotonic()
        job.progress_file.write_text(f"{done / total:.3f}")


def track_progress[Item](items: Sequence[Item]) -> Iterator[Item]:
    for done_count, item in enumerate(items):
        report_progress(done_count, len(items))
        yield item


def report_checkpoint() -> None:
    """Record that the task has saved work to resume from, so that the scheduler relaunches it if its job dies."""
    if job.checkpoint_file:
        job.checkpoint_file.touch()
        job.checkpoint_file = None


def prepare_logs(directory: Path, step_name: str, job_count: int) -> None:
    """Append the previous array's logs to STEP.earlier.log, and reserve the names of the next array's logs."""
    owned, combined_log = OwnedDirectory(directory, f"{step_name}-logs"), f"log/{step_name}.earlier.log"
    previous_logs = [directory / name for name in owned.record if name != combined_log]
    owned.reserve_names([combined_log, *(f"log/{step_name}.{number}.log" for number in range(1, job_count + 1))])
    (directory / "log").mkdir(exist_ok=True)
    for path in filter(Path.exists, previous_logs):
        with (directory / combined_log).open("ab") as file:
            file.write(path.read_bytes())
        path.unlink()


def get_launcher_safe_path(directory: Path) -> str:
    """Return a path to `directory` without shell syntax or `JOB`, both of which launchers expand.

    If necessary it is a symbolic link. The link is kept, so that the command in a log can be rerun.
    """
    for path in (str(directory), format_path(directory)):
        if re.fullmatch(r"[\w./][\w./-]*", path, re.ASCII) and "JOB" not in path:
            return path
    link = Path(".job-links") / compute_digest(str(directory))
    link.parent.mkdir(exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(directory)
    return str(link)
