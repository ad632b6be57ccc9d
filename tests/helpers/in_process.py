"""Runs the recipe's commands in the test's own process, with the real scheduler and worker but no shell.

It takes the arguments of `helpers.recipe.run_script`, and saves starting some forty interpreters in each experiment.
Tests of the shell, the launchers, signals and several targets use `helpers.recipe.run_script`.
"""

import contextlib
import importlib
import io
import os
import re
from pathlib import Path
from unittest import mock

from helpers.recipe import ROOT
from voxmood.commands.__main__ import run_command
from voxmood.commands.experiment_stage import STAGE_SCRIPTS
from voxmood.errors import UserError, describe_error
from voxmood.jobs import job_array
from voxmood.jobs.scheduler import Scheduler
from voxmood.jobs.targets import read_step
from voxmood.jobs.worker import run_tasks
from voxmood.report import page
from voxmood.scoring.batch import load_scorer


def run_in_process(script, *arguments, cwd, status=0, draw_figures=False):
    """Run `script`, assert its exit `status`, and return what it printed, without the jobs' logs.

    Matplotlib takes most of a small experiment's time, so the report has no figures unless `draw_figures` is set.
    """
    output, arguments = io.StringIO(), list(map(str, arguments))
    load_scorer.cache_clear()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        contextlib.nullcontext() if draw_figures else mock.patch.object(page, "_save_figures", _save_empty_figure),
    ):
        actual_status = _run_experiment(arguments) if script == "run.sh" else _run_script(script, arguments)
    assert actual_status == status, output.getvalue()
    return output.getvalue()


def get_error_in_process(script, *arguments, cwd):
    """Return the one error message of a script that must fail."""
    lines = run_in_process(script, *arguments, cwd=cwd, status=2).splitlines()
    (message,) = [line for line in lines if ": error: " in line]
    return message


def _save_empty_figure(directory, *_):
    """Replace `page._save_figures`: write only the file that stage 10 requires, and embed no image."""
    directory.mkdir(exist_ok=True)
    (directory / "systems.svg").touch()
    return {}


def _run_script(script, arguments):
    source = (ROOT / script).read_text()
    with _set_script_environment(script):
        if command := re.search(r'^python_command (.*?) "\$@"', source, re.MULTILINE):
            name, *fixed_arguments = command[1].split()
            return run_command(name, fixed_arguments + arguments)
        try:
            return _run_step((ROOT / script).stem, re.search(r"^module=(.*)", source, re.MULTILINE)[1], arguments)
        except (UserError, OSError) as error:
            print(f"{script}: error: {describe_error(error)}")
            return 2


def _set_script_environment(script):
    variables = {"VOXMOOD_SCRIPT": script, "VOXMOOD_SCRIPT_FILE": str(ROOT / script), "VOXMOOD_ROOT": str(ROOT)}
    return mock.patch.dict(os.environ, variables)


def _run_step(name, module, arguments):
    outcome = Scheduler(name, importlib.import_module(module).parse_step(name, arguments)).start_step()
    while not isinstance(outcome, int):
        array = job_array.JobArray(outcome.directory)
        # `run_tasks` points the process's job context at this array, so the context is restored afterwards.
        with mock.patch.dict(vars(job_array.job)), contextlib.redirect_stdout(io.StringIO()):
            run_tasks(array, module, "1")
        (array.directory / "status").write_text("0\n")
        outcome = Scheduler(name, read_step(module, array.step_file)).follow_array(array, os.getpid())
    return outcome


def _pop_option(arguments, flag):
    if flag not in arguments:
        return []
    index = arguments.index(flag)
    return [arguments.pop(index), arguments.pop(index)]


def _run_experiment(arguments):
    """Do what run.sh does for one target."""
    stage, stop_stage, job_count = (_pop_option(arguments, flag) for flag in ("--stage", "--stop-stage", "--nj"))
    first, last = int(stage[1]) if stage else 0, int(stop_stage[1]) if stop_stage else 10
    with _set_script_environment("run.sh"), contextlib.redirect_stdout(io.StringIO()) as output:
        if status := run_command("settings", stage + arguments):
            return status
    fields = output.getvalue().split("\0")
    corpus, source, data, exp, _, is_dry_run, _, target_count, audio, columns, *settings, _ = fields
    assert target_count == "1"
    if is_dry_run:
        with _set_script_environment("run.sh"):
            return run_command("make_fits.dry_run", [*stage, "--stop-stage", str(last), *settings])
    prepare = ["--audio", audio, "--columns", columns, source or f"{data}/demo", f"{data}/all"]
    calls = [(0, f"local/prepare_{corpus}.sh", prepare)] * (first == 0) + [(0, "steps/make_fits.sh", stage + settings)]
    for number in range(max(first, 1), last + 1):
        step_arguments = ["--exp", exp, *(job_count or ["--nj", "1"]), *["--force", "true"] * bool(stage)]
        calls.append((number, f"steps/{STAGE_SCRIPTS[number - 1]}.sh", step_arguments))
    for number, script, script_arguments in calls:
        print(f"Stage {number}: {script}")
        if status := _run_script(script, script_arguments):
            return status
    if last == 10:
        print(Path(exp, "RESULTS").read_text())
    return 0
