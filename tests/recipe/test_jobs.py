"""Killed runs and jobs, full disks, concurrent runs, and other launchers."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest

from helpers.in_process import run_in_process
from helpers.launching import (
    LOCAL_LAUNCHER,
    copy_recipe,
    is_process_alive,
    is_process_group_alive,
    wait_until,
    write_launcher,
)
from helpers.recipe import (
    ENVIRONMENT,
    EVERY_KIND,
    build_command,
    get_error_message,
    prepare_options,
    read_rows,
    run_script,
    write_rows,
)
from helpers.slurm import is_slurm_available, start_private_slurm
from helpers.small_study import read_small_rows, write_small_sheet
from voxmood.commands.experiment_stage import STAGE_SCRIPTS
from voxmood.formats.vector_tables import read_vectors

IVECTORS = "fits/main/ivectors/iv/ivector.scp"

# A minimal version of Kaldi's cluster launchers: it joins the words into a script under q/, named after the log,
# replaces every JOB, and runs the script with an empty environment.
KALDI_STYLE_LAUNCHER = """\
range=${1#JOB=} log=$2
shift 2
script=${log/\\/log\\///q/} line="$* >$log 2>&1"
script=${script/.JOB.log/.sh}
mkdir -p "${script%/*}"
echo "${line//JOB/\\$TASK}" >"$script"
for job in $(seq "${range%:*}" "${range#*:}"); do
  env -i PATH=/usr/bin:/bin TASK="$job" bash "$script" || exit 1
done
"""

# For each run: the stage that it cannot pass, its --nj, and the pattern of the file that triggers the kill.
KILL_POINTS = [
    (1, 3, "data/features/mfcc/.voxmood.cache/*.index"),  # a task is writing to the cache
    (2, 2, "data/turns/.stamp.json"),  # stage 1 is publishing its targets
    (3, 3, "fits/main/stats/*/.voxmood.work-*/done/[0-9]*"),  # a task is done
    (5, 2, "data/vectors/statistics/.voxmood.cache/*.index"),
    (6, 1, "fits/main/nnet/dnn/*/.voxmood.work-*/done/[0-9]*"),
    (8, 1, "fits/main/systems/ridge/.voxmood.work-*/done/[0-9]*"),
]


@pytest.fixture(scope="module")
def small_sheet(tmp_path_factory):
    return write_small_sheet(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def reference_exp(small_sheet, tmp_path_factory):
    """An experiment with every kind of audio system, from an uninterrupted run with one job."""
    directory = tmp_path_factory.mktemp("reference")
    run_in_process(
        "run.sh", *prepare_options(directory, small_sheet, EVERY_KIND), "--scale", "phq8", "--nj", 1, cwd=directory
    )
    return directory / "exp"


def start_run(directory, *arguments):
    """Start run.sh in a new session, with its output in run.log."""
    with (directory / "run.log").open("w") as log:
        return subprocess.Popen(
            build_command("run.sh", *arguments),
            cwd=directory,
            env=ENVIRONMENT,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def kill_when_file_exists(process, directory, pattern):
    """Send SIGKILL to the group of `process` once `pattern` matches in `directory`, and wait until the group ends."""
    deadline = time.monotonic() + 120
    try:
        while not any(directory.glob(pattern)):
            assert process.poll() is None and time.monotonic() < deadline, f"no file matched {pattern}"
            time.sleep(0.01)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    wait_until(lambda: not is_process_group_alive(process.pid))  # the jobs hold the lock until they exit


def assert_same_ivectors(expected_exp, actual_exp):
    expected = dict(read_vectors(expected_exp / IVECTORS))
    assert expected
    np.testing.assert_equal(dict(read_vectors(actual_exp / IVECTORS)), expected)


def test_run_killed_in_several_stages_matches_uninterrupted_run(reference_exp, small_sheet, tmp_path):
    arguments, exp = [*prepare_options(tmp_path, small_sheet, EVERY_KIND), "--scale", "phq8"], tmp_path / "exp"
    killed_stages = []
    for stage, job_count, pattern in KILL_POINTS:
        assert not any(exp.glob(pattern))
        # The launcher of this stage does not return, so the run cannot pass the stage however late the kill is.
        block = f"[[ $2 != */{STAGE_SCRIPTS[stage - 1]}.JOB.log ]] || {{ trap '' TERM; exec sleep 300; }}"
        launcher = write_launcher(tmp_path, f'{LOCAL_LAUNCHER} "$@" || exit\n{block}')
        kill_when_file_exists(start_run(tmp_path, *arguments, *launcher, "--nj", job_count), exp, pattern)
        killed_stages.append(int(re.findall(r"Stage (\d+):", (tmp_path / "run.log").read_text())[-1]))
    assert killed_stages in ([1, 1, 3, 5, 6, 8], [1, 2, 3, 5, 6, 8])
    run_in_process("run.sh", *arguments, "--nj", 2, cwd=tmp_path)
    assert_same_ivectors(reference_exp, exp)
    for name in ("RESULTS", "predictions.tsv"):
        assert (exp / name).read_text() == (reference_exp / name).read_text()


def test_killed_job_fails_step_with_log_tail_and_rerun_computes_only_missing_rows(sheet, tmp_path):
    (tmp_path / "data").mkdir()
    pipes = [f"u{i:02} echo >>$PWD/calls; cat {row['path']} |\n" for i, row in enumerate(read_rows(sheet)[:8])]
    pipes[6] = pipes[6].replace("echo", "[ -e $PWD/fixed ] || kill -9 $PPID; echo")
    (tmp_path / "data/wav.scp").write_text("".join(pipes))
    output = run_script("steps/make_mfcc.sh", "--nj", 1, "data", cwd=tmp_path, status=2)
    assert "2 of 8 tasks did not finish. The end of data/log/make_mfcc.1.log" in output
    assert "memory" in output
    assert not (tmp_path / "data/feats.scp").exists()
    (tmp_path / "fixed").touch()
    (tmp_path / "calls").unlink()
    run_script("steps/make_mfcc.sh", "--nj", 1, "data", cwd=tmp_path)
    assert len((tmp_path / "calls").read_text()) <= 3  # the two tasks, and perhaps the killed job's orphaned pipe
    assert len((tmp_path / "data/feats.scp").read_text().splitlines()) == 8


def test_run_fails_if_launcher_exits_0_without_running_jobs(small_sheet, tmp_path):
    arguments = [*prepare_options(tmp_path, small_sheet), *write_launcher(tmp_path, "exit 0")]
    output = run_script("run.sh", *arguments, cwd=tmp_path, status=2, environment={"VOXMOOD_PATIENCE": "1"})
    assert "did not finish. The launcher left no log" in output


def test_run_on_full_disk_publishes_no_partial_result(reference_exp, small_sheet, tmp_path):
    launcher = write_launcher(tmp_path, f'ulimit -f 4\nexec {LOCAL_LAUNCHER} "$@"')
    assert "free space" in get_error_message(
        "run.sh", *prepare_options(tmp_path, small_sheet), *launcher, "--nj", 1, cwd=tmp_path
    )
    assert not (tmp_path / "exp/data/features/mfcc/feats.scp").exists()
    run_in_process("run.sh", "--exp", "exp", "--stop-stage", 4, cwd=tmp_path)
    assert_same_ivectors(reference_exp, tmp_path / "exp")


def test_run_rejects_concurrent_run_and_stops_jobs_on_sigint(small_sheet, tmp_path):
    launcher = write_launcher(tmp_path, f'exec {LOCAL_LAUNCHER} JOB=1:1 "$2" bash slow_job')
    (tmp_path / "slow_job").write_text("echo $$ >pid.tmp; mv pid.tmp pid; exec sleep 60\n")
    process = start_run(tmp_path, *prepare_options(tmp_path, small_sheet), *launcher)
    wait_until((tmp_path / "pid").exists)
    assert "another run is using" in get_error_message("run.sh", "--exp", "exp", cwd=tmp_path)
    assert "another run is writing" in get_error_message("steps/make_mfcc.sh", "--exp", "exp", cwd=tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20) != 0
    wait_until(lambda: not is_process_alive(int((tmp_path / "pid").read_text())))
    run_script("run.sh", "--exp", "exp", "--nj", 1, "--stop-stage", 1, cwd=tmp_path)


def test_names_with_shell_metacharacters_work_with_kaldi_style_launcher(tmp_path):
    name = "ğı JOB 'a' \"b\" $(touch injected); `x` [1]*"
    checkout, rows = copy_recipe(tmp_path / name), read_small_rows()
    for row in rows[::5]:
        row["path"] = shutil.copy(row["path"], checkout / f"{row['speaker']} {name}.flac")
        row["speaker"] = name + row["speaker"]
    job_options = [*write_launcher(checkout, KALDI_STYLE_LAUNCHER), "--nj", 1]
    sheet = write_rows(checkout / "s.csv", rows)
    run_script(checkout / "run.sh", *prepare_options(checkout, sheet, exp=name), *job_options, cwd=checkout)
    run_script(checkout / "steps/score.sh", *job_options, f"{name}/model", "s.csv", f"out {name}", cwd=checkout)
    assert not list(tmp_path.rglob("injected"))
    assert all(link.resolve().name.endswith(name) for link in (checkout / ".job-links").iterdir())
    assert (checkout / name / "excluded.tsv").read_text().count("\n") == 1


@pytest.mark.skipif(not is_slurm_available(), reason="needs Slurm's daemons, and root to start them")
def test_run_on_slurm_matches_local_ivectors(reference_exp, small_sheet, tmp_path):
    with start_private_slurm() as environment:
        arguments = [
            *prepare_options(tmp_path, small_sheet),
            "--cmd",
            "utils/slurm.sh --mem 1G",
            "--nj",
            3,
            "--stop-stage",
            4,
        ]
        run_script("run.sh", *arguments, cwd=tmp_path, environment=environment)
    assert "Running on" in (tmp_path / "exp/log/make_mfcc.3.log").read_text()
    assert_same_ivectors(reference_exp, tmp_path / "exp")
