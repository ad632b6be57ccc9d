"""`python -m voxmood.commands MODULE[.FUNCTION] ARGS...` calls FUNCTION, by default `main`, with the list ARGS.

The name `plan` calls the scheduler of a step: `plan NAME MODULE start ARGS...`, or
`plan NAME MODULE follow ARRAY_DIRECTORY LAUNCHER_PID`.
"""

import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path

from voxmood.commands.arguments import get_script_name
from voxmood.errors import UserError, describe_error
from voxmood.runtime import reduce_garbage_collection


def run_command(name: str, argv: list[str]) -> int:
    """Run the command `name` and return its exit status. A user error is printed as one line, with status 2."""
    module, _, function = name.partition(".")
    try:
        if name == "plan":
            return _run_scheduler(*argv)
        return getattr(importlib.import_module(f"voxmood.commands.{module}"), function or "main")(argv) or 0
    except (UserError, OSError) as error:
        print(f"{get_script_name()}: error: {describe_error(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run_scheduler(name: str, module: str, action: str, *arguments: str) -> int:
    """Print the next job array's job count, log directory and directory, which utils/step.sh reads.

    If no job is due, print nothing and return the step's exit status.
    """
    from voxmood.jobs.job_array import JobArray, get_launcher_safe_path
    from voxmood.jobs.scheduler import Scheduler
    from voxmood.jobs.targets import read_step

    array = JobArray(Path(arguments[0]).absolute()) if action == "follow" else None
    step = (
        read_step(module, array.step_file)
        if array
        else importlib.import_module(module).parse_step(name, list(arguments))
    )
    with redirect_stdout(sys.stderr):
        scheduler = Scheduler(name, step)
        outcome = scheduler.follow_array(array, int(arguments[1])) if array else scheduler.start_step()
    if isinstance(outcome, int):
        return outcome
    root = get_launcher_safe_path(step.directory)
    print(outcome.task_list.job_count, f"{root}/log", f"{root}/{outcome.directory.relative_to(step.directory)}")
    return 0


if __name__ == "__main__":
    with reduce_garbage_collection():
        sys.exit(run_command(sys.argv[1], sys.argv[2:]))
