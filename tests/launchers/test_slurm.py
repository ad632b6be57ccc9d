"""utils/slurm.sh on a real Slurm, with MaxArraySize=3."""

import os
import signal
import subprocess

import pytest

from helpers.launching import COUNT_CONCURRENT_JOBS, METACHARACTER_NAME, ROOT, Launcher, is_process_alive, wait_until
from helpers.slurm import is_slurm_available, start_private_slurm

pytestmark = pytest.mark.skipif(not is_slurm_available(), reason="needs root and Slurm on loopback")

SLEEP_SCRIPT = "echo $$ >>pids; exec sleep 300"


@pytest.fixture(scope="module")
def cluster():
    with start_private_slurm(max_array_size=3) as variables:
        yield variables


@pytest.fixture
def slurm(cluster, tmp_path):
    (tmp_path / METACHARACTER_NAME).mkdir()
    return Launcher("slurm.sh", tmp_path / METACHARACTER_NAME, cluster)


def run_slurm_command(slurm, *command):
    return subprocess.check_output(command, env=os.environ | slurm.environment, text=True).split()


def list_queued_jobs(slurm, state="PENDING,RUNNING"):
    return run_slurm_command(slurm, "squeue", "--noheader", "--array", f"--states={state}", "--format=%i")


def test_slurm_splits_range_above_array_limit_and_applies_resources(slurm):
    slurm.write_file(
        "job.sh", COUNT_CONCURRENT_JOBS + 'echo "$1 $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $VOXMOOD_ROOT"'
    )
    options = ["--mem", "1G", "--num-threads", "2", "--max-jobs-run", "1", "--gpu", "0"]
    result = slurm(*options, "JOB=7:10", "log/x.JOB.log", "bash", "job.sh", "JOB")
    assert (result.returncode, result.stderr) == (0, "")
    for job in range(7, 11):
        lines = slurm.read_file(f"log/x.{job}.log").splitlines()
        assert lines[0].startswith("# Running on ")
        assert lines[1] == f"# bash job.sh {job}"
        assert lines[4] == f"{job} 2 1024 {ROOT}"
        assert lines[-1].endswith("with status 0")
    assert slurm.get_max_concurrency() == 1
    assert not list(slurm.directory.glob("log/q/*"))


def test_slurm_counts_failures_and_sources_path_sh_of_working_directory(slurm):
    slurm.directory /= "back\\slash"
    slurm.write_file("path.sh", "export GOOD=2")
    result = slurm("JOB=1:3", "100%a/x.JOB.log", "test", "JOB", "=", "$GOOD")
    assert result.returncode == 1
    assert result.stderr.endswith("2 of 3 jobs failed; job 1 exited with status 1. See 100%a/x.1.log\n")


def test_slurm_appends_slurm_messages_to_log_of_cancelled_job(slurm):
    slurm.write_file("job.sh", "trap 'exit 0' TERM; echo $$ >>pids; sleep 300 & wait")
    process = slurm.start("x.log", "bash", "job.sh")
    slurm.wait_for_pids(1)
    run_slurm_command(slurm, "scancel", *list_queued_jobs(slurm))
    assert "job 1 was cancelled" in process.communicate()[1]
    assert "CANCELLED AT" in slurm.read_file("x.log")


def test_slurm_fails_task_cancelled_while_pending(slurm):
    slurm.write_file("x.2.log", "an earlier success")
    slurm.write_file("job.sh", "echo $$ >>pids; until [ -e go ]; do sleep 0.1; done")
    process = slurm.start("--max-jobs-run", "1", "JOB=1:2", "x.JOB.log", "bash", "job.sh")
    slurm.wait_for_pids(1)
    run_slurm_command(slurm, "scancel", *list_queued_jobs(slurm, "PENDING"))
    slurm.write_file("go", "")
    assert "1 of 2 jobs failed; job 2 was cancelled" in process.communicate()[1]
    assert process.returncode == 1
    assert "earlier" not in slurm.read_file("x.2.log")


@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_slurm_cancels_running_and_pending_jobs_on_signal(slurm, send_signal, signal_number):
    slurm.write_file("job.sh", SLEEP_SCRIPT)
    process = slurm.start("--max-jobs-run", "1", "JOB=1:3", "x.JOB.log", "bash", "job.sh")
    (pid,) = slurm.wait_for_pids(1)
    send_signal(process.pid, signal_number)
    process.communicate()
    assert process.returncode == -signal_number
    assert not list_queued_jobs(slurm)
    wait_until(lambda: not is_process_alive(pid))


def test_slurm_is_silent_on_sigterm_and_removes_logs_of_unstarted_jobs(slurm):
    slurm.write_file("job.sh", f"[ $1 = 1 ] || {{ trap '' TERM; {SLEEP_SCRIPT}; }}")
    process = slurm.start("--max-jobs-run", "1", "JOB=1:3", "log/x.JOB.log", "bash", "job.sh", "JOB")
    slurm.wait_for_pids(1)
    process.terminate()
    assert process.communicate() == ("", "")
    assert not list_queued_jobs(slurm)
    assert sorted(path.name for path in slurm.directory.glob("log/**/*")) == ["q", "x.1.log", "x.2.log"]
    relaunch = slurm("JOB=1:1", "log/x.JOB.log", "true")  # while job 2 is still ending
    assert (relaunch.returncode, relaunch.stderr) == (0, "")


def test_slurm_overrides_conflicting_environment_variables(slurm):
    slurm.environment = slurm.environment | {
        "SBATCH_JOB_NAME": "mine",
        "SBATCH_ARRAY_INX": "2",
        "SBATCH_OUTPUT": "mine.out",
        "SBATCH_ERROR": "mine.err",
        "SBATCH_INPUT": "absent",
        "SBATCH_WAIT": "1",
        "SQUEUE_PARTITION": "absent",
    }
    result = slurm("JOB=1:2", "log/x.JOB.log", "test", "JOB", "=", "1")
    assert result.returncode == 1
    assert "1 of 2 jobs failed; job 2 exited with status 1" in result.stderr
    assert [path.name for path in slurm.directory.iterdir()] == ["log"]


def test_slurm_cancels_only_orphaned_jobs_of_same_log(slurm, tmp_path):
    unrelated_launcher = Launcher("slurm.sh", tmp_path, slurm.environment)
    processes = []
    for launcher in (slurm, unrelated_launcher):
        launcher.write_file("job.sh", SLEEP_SCRIPT)
        processes.append(launcher.start("JOB=1:1", "x.JOB.log", "bash", "job.sh"))
    (orphan_pid,), (unrelated_pid,) = slurm.wait_for_pids(1), unrelated_launcher.wait_for_pids(1)
    os.killpg(processes[0].pid, signal.SIGKILL)
    processes[0].communicate()
    assert is_process_alive(orphan_pid)

    result = slurm("JOB=1:1", "./x.JOB.log", "!", "ps", "-o", "stat=", "-p", str(orphan_pid), "|", "grep", "-v", "Z")
    assert result.returncode == 0
    assert "left by an earlier launch" in result.stderr
    assert is_process_alive(unrelated_pid)
    processes[1].terminate()
    processes[1].communicate()


def test_slurm_reports_rejected_submission(slurm):
    result = slurm("--partition", "absent", "x.log", "true")
    assert result.returncode == 2
    assert "invalid partition" in result.stderr.lower()
    assert "did not submit" in result.stderr
