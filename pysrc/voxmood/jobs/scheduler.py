"""The scheduler: it finds a step's stale targets, lists their tasks as job arrays, and publishes finished targets.

utils/step.sh starts it once to list the first array, and then once beside each array, to monitor it and list the next.
It determines completion from the tasks' marker files, not from the launcher's exit status.
"""

import fcntl
import os
import shutil
import signal
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from voxmood.errors import UserError, format_path, print_message
from voxmood.jobs.job_array import JobArray, ListedTask, TaskList, get_allocation_id, prepare_logs
from voxmood.jobs.targets import BuildTarget, Step, list_transitive_dependencies, read_stamp
from voxmood.storage.directories import PRIVATE_PREFIX
from voxmood.storage.files import write_json

MAX_PRINTED_NOTES = 5
LOCK_TIMEOUT_SECONDS = 2  # for the processes of a run that was just killed to exit
MARKER_TIMEOUT_SECONDS = float(os.environ.get("VOXMOOD_PATIENCE", 60))  # for a marker file to appear on a shared disk
PROGRESS_INTERVAL_SECONDS = 20  # between progress lines, when stderr is not a terminal
GRACE_SECONDS = 5  # for jobs that have finished their tasks to close their logs


class Scheduler:
    """Its methods return the next job array to run or, when the step is finished, its exit status."""

    def __init__(self, name: str, step: Step) -> None:
        self._name, self._step = name, step
        self._jobs_directory = step.directory / PRIVATE_PREFIX / "jobs" / name

    def start_step(self) -> JobArray | int:
        step = self._step
        step.validate_inputs()
        check_dependencies(step.get_targets())
        with lock_step(self._jobs_directory, step.directory):
            is_verbose, targets = step.begin_run(), step.get_targets()
            for target in targets if step.job_options.force else ():
                target.mark_stale()
            reasons = {member: member.get_stale_reason() for target in targets for member in target.members}
            if is_verbose:
                skipped = "  Skipped: the configuration needs nothing from this step."
                print_message(describe_work(reasons) if targets else skipped)
            for member, reason in reasons.items():
                member.owned_directory.check_conflicts(member.file_names if reason else ())
            pending = [target for target in targets if any(reasons[member] for member in target.members)]
            for target in targets:
                (target.prepare_run if target in pending else target.discard_work)()
            return self._schedule_array(f"{uuid.uuid4().hex[:8]}-1", pending, step.job_options.job_count, [], 0)

    def follow_array(self, array: JobArray, launcher_pid: int) -> JobArray | int:
        """Wait for the launcher of `array`, and continue the step."""
        with suppress(UserError):  # it is raised again below, when no job is left running
            self._step.get_targets()  # reads the lists while the jobs run
        _monitor_array(array, launcher_pid)
        run_id, number = array.directory.name.split("-")
        array.closed.touch()
        for directory in self._jobs_directory.glob("*-*"):
            if not directory.name.startswith(run_id):
                shutil.rmtree(directory, ignore_errors=True)
        done_count, task_list = self._check_array(array), array.task_list
        pending, name = list(get_pending_targets(self._step, array).values()), f"{run_id}-{int(number) + 1}"
        return self._schedule_array(name, pending, task_list.max_job_count, task_list.notes, done_count)

    def _schedule_array(
        self, array_name: str, pending: list[BuildTarget], job_count: int, notes: list[str], done_count: int
    ) -> JobArray | int:
        """Publish the `pending` targets that have no task left, until some task is due or no target is pending."""
        tasks: list[ListedTask] = []
        while pending and not tasks:
            unfinished = set(pending)
            ready = [target for target in pending if unfinished.isdisjoint(target.get_dependencies().values())]
            for target in sorted(ready, key=lambda target: -target.cost):
                if due_tasks := list_due_tasks(target, job_count):
                    tasks += due_tasks
                else:
                    notes = list(dict.fromkeys(notes + publish_target(target)))
                    pending.remove(target)
        if not tasks:
            for note in notes[:MAX_PRINTED_NOTES]:
                print_message(f"  Note: {note}")
            if omitted := notes[MAX_PRINTED_NOTES:]:
                print_message(f"  ... and {len(omitted)} more notes, in {format_path(self._step.directory / 'log')}.")
            return self._step.finish_run()
        inputs = {str(target.directory): target.resolved_inputs for target in pending}
        array, size = JobArray(self._jobs_directory / array_name), min(job_count, len(tasks))
        array.task_list = TaskList(tasks, size, job_count, inputs, notes, done_count, get_allocation_id())
        prepare_logs(self._step.directory, self._name, size)
        write_json(array.step_file, self._step, indent=1)  # no NFS client has cached the absence of a new `array_name`
        write_json(array.task_file, array.task_list, indent=1)
        array.write_script()
        return array

    def _check_array(self, array: JobArray) -> int:
        """Return the round's count of done tasks if it must be relaunched, and 0 if it is finished.

        Raise `UserError` if a task reported an error, or if the launch made no progress.
        """
        if array.error.exists():
            raise UserError(array.error.read_text(errors="replace"))
        tasks = array.task_list.tasks
        if not (unfinished := _wait_for_markers(tasks, MARKER_TIMEOUT_SECONDS if array.launcher_status == 0 else 0)):
            return 0
        total_count = array.task_list.previous_done_count + len(tasks)
        summary = f"{len(unfinished)} of {total_count} tasks did not finish."
        if len(unfinished) < len(tasks) or array.checkpoint.exists():
            print_message(f"  {summary} The jobs made progress, so those are launched again.")
            return total_count - len(unfinished)
        job_number = next(filter(None, map(array.get_task_owner, range(len(tasks)))), "1")
        if not (log := self._step.directory / f"log/{self._name}.{job_number}.log").exists():
            raise UserError(f"{summary} The launcher left no log; check --cmd.")
        tail = "".join(f"  | {line}\n" for line in log.read_text(errors="replace").splitlines()[-12:])
        remedy = "Fix the cause and rerun; only the unfinished work is redone."
        raise UserError(f"{summary} The end of {format_path(log)}:\n{tail}{remedy}")


@contextmanager
def lock_step(jobs_directory: Path, step_directory: Path) -> Iterator[None]:
    """Exclude other runs of the step from `step_directory`. While jobs run, the step's shell holds the same lock."""
    jobs_directory.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    with (jobs_directory / "lock").open("w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    path = format_path(step_directory)
                    raise UserError(f"another run is writing to {path}. Wait for it, or stop it.") from None
                time.sleep(0.1)
            except OSError:  # a file system without locks: `acquire_lock` in utils/common.sh warns the user
                break
        yield


def get_pending_targets(step: Step, array: JobArray) -> dict[str, BuildTarget]:
    """Return the unfinished targets by directory, with their inputs pinned to those at the start of `step`."""
    step.check_unchanged()
    targets = {str(target.directory): target for target in step.get_targets()}
    for directory, inputs in array.task_list.pending.items():
        targets[directory].pin_inputs(inputs)
    return {directory: targets[directory] for directory in array.task_list.pending}


def describe_work(reasons: Mapping[BuildTarget, str | None]) -> str:
    """Return a "To do" line for each distinct stale reason in `reasons`."""
    paths_by_reason = defaultdict(list)
    for target, reason in reasons.items():
        paths_by_reason[reason].append(target.directory)
    lines = [
        f"  To do: {format_path(first)}{f' and {len(others)} more' if others else ''} ({reason})"
        for reason, (first, *others) in paths_by_reason.items()
        if reason
    ]
    return "\n".join(lines) or "  Up to date."


def check_dependencies(targets: Sequence[BuildTarget]) -> None:
    """Raise `UserError`, naming the earliest stage, if a dependency of `targets` is stale."""
    for target in sorted(list_transitive_dependencies(targets), key=lambda target: target.stage):
        if reason := target.get_stale_reason():
            raise UserError(
                f"stage {target.stage} must run first ({format_path(target.directory)}: {reason}). "
                f"Run ./run.sh without --stage, or with --stage {target.stage}."
            )


def list_tasks(target: BuildTarget, job_count: int) -> list[list[ListedTask]]:
    """Return the tasks of `target` by round."""
    rounds: list[list[ListedTask]] = []
    for round_index, tasks in enumerate(target.list_rounds(job_count)):
        rounds.append([])
        for index, task in enumerate(tasks):
            title = f"{format_path(target.directory)}: {task.title}"
            marker_file = target.work_directory / f"done/{round_index + 1}.{index + 1}of{len(tasks)}"
            rounds[-1].append(ListedTask(title, str(target.directory), round_index, index, str(marker_file)))
    return rounds


def list_due_tasks(target: BuildTarget, job_count: int) -> list[ListedTask]:
    """Return the unfinished tasks of the round after the last finished one."""
    if read_stamp(target.work_directory):
        return []
    for directory in (target.staging_directory, target.work_directory / "done"):
        directory.mkdir(parents=True, exist_ok=True)
    due_tasks: list[ListedTask] = []
    for tasks in reversed(list_tasks(target, job_count)):
        if not (unfinished := [task for task in tasks if not task.is_done]):
            break
        due_tasks = unfinished
    return due_tasks


def publish_target(target: BuildTarget) -> list[str]:
    """Publish `target`, and return the notes of its tasks."""
    marker_files = sorted(target.work_directory.glob("done/[0-9]*"))
    notes = list(dict.fromkeys(line for path in marker_files for line in path.read_text().splitlines()))
    target.publish_files(notes)
    return notes


def _wait_for_markers(tasks: list[ListedTask], timeout_seconds: float) -> list[ListedTask]:
    """Return the `tasks` that have no marker file after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        # Listing a directory makes an NFS client revalidate its cached entries.
        directories = {Path(task.marker_file).parent for task in tasks}
        marker_files = {str(path) for directory in directories for path in directory.glob("*")}
        tasks = [task for task in tasks if task.marker_file not in marker_files]
        if not tasks or time.monotonic() >= deadline:
            return tasks
        time.sleep(0.5)


def _monitor_array(array: JobArray, launcher_pid: int) -> None:
    """Print progress until the shell has written the launcher's status.

    If every task is done but the launcher still waits for queued jobs, send it SIGTERM, on which it cancels them.
    """
    shell_pid, is_terminal = os.getppid(), sys.stderr.isatty()
    start_time = poll_time = print_time = unfinished_time = time.monotonic()
    unfinished, is_signalled = list(array.task_list.tasks), False
    while array.launcher_status is None:
        time.sleep(min(0.5, 0.004 + (time.monotonic() - start_time) / 500))  # low latency for short arrays
        if os.getppid() != shell_pid:
            raise KeyboardInterrupt  # the step was killed
        if (now := time.monotonic()) - poll_time < 1:
            continue
        poll_time = now
        if is_terminal or now - print_time >= PROGRESS_INTERVAL_SECONDS:
            print_time = now
            line = f"  {array.directory.parent.name}: {array.get_done_fraction():.0%} after {now - start_time:.0f} s"
            print(line, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
        while unfinished and unfinished[-1].is_done:
            unfinished.pop()
        if unfinished:
            unfinished_time = now
        elif now - unfinished_time > 1 + GRACE_SECONDS and not is_signalled:
            is_signalled = True
            with suppress(ProcessLookupError):
                os.kill(launcher_pid, signal.SIGTERM)
    if is_terminal:
        print("\033[K", end="", file=sys.stderr, flush=True)
