"""One job of an array: `python -m voxmood.jobs.worker ARRAY_DIRECTORY MODULE JOB`.

It claims and runs tasks until none is left. If the array is closed, as when the first line of the job's log is pasted
into a shell, it reruns the tasks that it had claimed.
"""

import os
import signal
import sys
from pathlib import Path

from voxmood.errors import StoppedError, UserError, describe_error, print_message
from voxmood.jobs import scheduler
from voxmood.jobs.job_array import JobArray, ListedTask, TaskList, get_allocation_id, job
from voxmood.jobs.targets import BuildTarget, read_step
from voxmood.runtime import count_cores, reduce_garbage_collection
from voxmood.storage.files import write_text


def configure_threads(task_list: TaskList) -> None:
    """Set the thread counts, before NumPy loads. Libraries default to one thread, so `--nj` changes no result."""
    granted = os.environ.get("VOXMOOD_NUM_THREADS")  # from utils/local.sh --num-threads
    # A job in the scheduler's allocation shares that allocation's cores with the array's other jobs.
    if not granted and get_allocation_id() not in ("", task_list.scheduler_allocation):
        granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("NSLOTS") or "1"
    job.threads = int(granted) if granted else max(1, count_cores() // task_list.job_count)
    os.environ.setdefault("OMP_NUM_THREADS", granted or "1")
    print(f"threads: {job.threads} for the job, {os.environ['OMP_NUM_THREADS']} for numerical libraries", flush=True)


def run_tasks(array: JobArray, module: str, job_number: str) -> None:
    job.progress_file, job.checkpoint_file = array.directory / f"progress.{job_number}", array.checkpoint
    targets: dict[str, BuildTarget] = {}
    for index, task in enumerate(array.task_list.tasks):
        if array.error.exists() or array.closed.exists():
            break
        if task.is_done or not array.claim_task(index, job_number):
            continue
        try:
            targets = targets or scheduler.get_pending_targets(read_step(module, array.step_file), array)
            _run_task(task, targets[task.target_directory], array.task_list.max_job_count)
        except StoppedError, SystemExit:
            array.release_task(index)
            raise
        except (UserError, OSError) as error:
            write_text(array.error, describe_error(error))
            raise
        finally:
            job.progress_file.unlink(missing_ok=True)


def rerun_tasks(array: JobArray, module: str, job_number: str) -> None:
    """Rerun the job's tasks on the current inputs, after any previous rounds whose results were discarded."""
    claimed = [task for index, task in enumerate(array.task_list.tasks) if array.get_task_owner(index) == job_number]
    if not claimed:
        print("This job claimed no task.")
        return
    step, job_count = read_step(module, array.step_file), array.task_list.max_job_count
    targets = {str(target.directory): target for target in step.get_targets()}
    with scheduler.lock_step(array.directory.parent, step.directory):
        for directory in dict.fromkeys(task.target_directory for task in claimed):
            tasks, rounds = [task for task in claimed if task.target_directory == directory], []
            if target := targets.get(directory):
                scheduler.check_dependencies([target])  # or results from stale files would be stamped as current
                target.prepare_rerun()
                rounds = scheduler.list_tasks(target, job_count)
            round_index = tasks[0].round_index
            if not target or round_index >= len(rounds) or tasks[-1].index >= len(rounds[round_index]):
                raise UserError(f"the step no longer has the task '{tasks[-1].title}'. Run the step again.")
            prerequisites = [task for previous in rounds[:round_index] for task in previous if not task.is_done]
            for task in prerequisites + [rounds[round_index][task.index] for task in tasks]:
                _run_task(task, target, job_count)
            if target.get_stale_reason() and not scheduler.list_due_tasks(target, job_count):
                scheduler.publish_target(target)
            else:
                target.restore_files()


def _run_task(task: ListedTask, target: BuildTarget, job_count: int) -> None:
    print(task.title, flush=True)
    target.staging_directory.mkdir(parents=True, exist_ok=True)
    target.list_rounds(job_count)[task.round_index][task.index].run()
    write_text(Path(task.marker_file), "\n".join(job.notes))
    job.notes.clear()


def main(array_directory: str, module: str, job_number: str) -> int:
    array = JobArray(Path(array_directory))
    configure_threads(array.task_list)
    # A cluster sends SIGTERM at a time limit. Raising SystemExit lets the job release its task.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        (rerun_tasks if array.closed.exists() else run_tasks)(array, module, job_number)
    except (UserError, OSError) as error:
        print_message(f"error: {describe_error(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    with reduce_garbage_collection():
        sys.exit(main(*sys.argv[1:]))
