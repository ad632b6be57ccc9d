"""utils/local.sh: logs, concurrency, GPUs and signals."""

import os
import random
import re
import signal

import pytest

from helpers.launching import COUNT_CONCURRENT_JOBS, METACHARACTER_NAME, Launcher, is_process_alive, wait_until


@pytest.fixture
def local(tmp_path):
    (tmp_path / METACHARACTER_NAME).mkdir()
    return Launcher("local.sh", tmp_path / METACHARACTER_NAME)


def test_local_writes_log_in_kaldi_format(local):
    result = local("JOB=2:3", "exp/JOB/x.JOB.log", "echo", "outJOB", ";", "echo", "err", ">&2")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert sorted(path.name for path in local.directory.glob("exp/*/*")) == ["x.2.log", "x.3.log"]
    date = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \S+ \d{4}"
    assert re.fullmatch(
        rf"# echo out3 ; echo err >&2\n# Started at {date}\n#\nout3\nerr\n# Accounting: time=\d+ threads=1\n"
        rf"# Ended \(code 0\) at {date}, elapsed time \d+ seconds\n",
        local.read_file("exp/3/x.3.log"),
    )


def test_local_quotes_words_by_kaldi_rule(local):
    words = ["printf", "'<%s>'", "two  words", 'say "so" $x', "", "$((1+N))", "|", "tr", "w", "W", ">out"]
    assert local("N=4", "x.log", *words).returncode == 0
    assert local.read_file("out") == '<tWo  Words><say "so" $x><><5>'


def test_local_without_range_keeps_job_name_and_ignores_cluster_options(local):
    options = ["--mem", "4G", "-V", "-pe", "smp", "2", "-l", "arch=x", "--config", "absent.conf"]
    assert local(*options, "JOB.log", "false", "|", "echo", "JOB").returncode == 0
    assert "\nJOB\n" in local.read_file("JOB.log")


@pytest.mark.parametrize("limit", ["1", "3", "200"])
def test_local_counts_every_failed_job(local, limit):
    job_scripts = random.Random(limit).choices(["true", "exit 3", "exit 127", "kill -9 $$"], k=120)
    for job, job_script in enumerate(job_scripts, 1):
        local.write_file(f"{job}.sh", job_script)
    result = local("JOB=1:120", "--max-jobs-run", limit, "log/JOB.log", "bash", "JOB.sh")
    failed = [job for job, job_script in enumerate(job_scripts, 1) if job_script != "true"]
    assert result.returncode == 1
    assert re.fullmatch(rf".*: {len(failed)} of 120 jobs failed; .* See log/{failed[0]}.log\n", result.stderr)


@pytest.mark.parametrize(
    ("job_script", "message"),
    [("exit 3", "exited with status 3"), ("kill -9 $$", "lack of memory"), ("kill -USR1 $$", "by SIGUSR1")],
)
def test_local_reports_failure_cause(local, job_script, message):
    local.write_file("job.sh", job_script)
    assert message in local("x.log", "bash", "job.sh").stderr


def test_local_fails_if_log_is_unwritable(local):
    local.write_file("file", "")
    assert local("file/x.log", "touch", "ran").returncode == 1
    assert not (local.directory / "ran").exists()


@pytest.mark.parametrize(("options", "expected"), [([], 4), (["--max-jobs-run", "3"], 3), (["--num-threads", "2"], 2)])
def test_local_limits_concurrent_jobs(local, tmp_path, options, expected):
    (tmp_path / "nproc").write_text('#!/bin/sh\necho "${OMP_NUM_THREADS:-4}"\n')
    (tmp_path / "nproc").chmod(0o755)
    local.environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    # The first jobs wait for each other, so a lower concurrency would time out.
    barrier = f"touch seen.$1; until [ -e seen.{expected} ]; do sleep 0.02; done\n"
    local.write_file("job.sh", barrier + COUNT_CONCURRENT_JOBS)
    assert local(*options, "JOB=1:5", "JOB.log", "timeout", "20", "bash", "job.sh", "JOB").returncode == 0
    assert local.get_max_concurrency() <= expected


@pytest.mark.parametrize(("options", "expected"), [("", "unset"), ("--num-threads 1", "1"), ("-pe smp 3", "3")])
def test_local_exports_thread_count_only_if_given(local, monkeypatch, options, expected):
    monkeypatch.delenv("VOXMOOD_NUM_THREADS", raising=False)
    assert local(*options.split(), "x.log", "echo", "${VOXMOOD_NUM_THREADS-unset}", ">out").returncode == 0
    assert local.read_file("out") == f"{expected}\n"


def test_local_assigns_distinct_gpus_to_running_jobs(local):
    local.environment = {"CUDA_VISIBLE_DEVICES": "4,5,6,7,8"}
    local.write_file("job.sh", "set -e; d=$CUDA_VISIBLE_DEVICES; mkdir $d; echo $d >>used; sleep 0.1; rmdir $d")
    assert local("--gpu", "2", "JOB=1:5", "JOB.log", "bash", "job.sh").returncode == 0
    assert set(local.read_file("used").split()) == {"4,5", "6,7"}


@pytest.mark.parametrize(("pick", "rerun", "status"), [("failed", "2 3", 0), ("incomplete", "3", 1)])
def test_local_pick_reruns_selected_jobs(local, pick, rerun, status):
    local("JOB=1:2", "JOB.log", "test", "JOB", "=", "1")
    assert local("--pick", pick, "JOB=1:3", "JOB.log", "echo", "JOB", ">>ran").returncode == status
    assert sorted(local.read_file("ran").split()) == rerun.split()


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGKILL)],
)
def test_local_terminates_all_descendants_on_signal(local, send_signal, signal_number):
    local.write_file("job.sh", "bash -c 'sleep 300 & echo $$ $! >>pids; wait' & echo $$ >>pids; wait")
    process = local.start("--max-jobs-run", "2", "JOB=1:3", "JOB.log", "bash", "job.sh")
    pids = local.wait_for_pids(6)
    send_signal(process.pid, signal_number)
    process.communicate()
    assert process.returncode == -signal_number
    wait_until(lambda: not any(map(is_process_alive, pids)))
    assert not (local.directory / "3.log").exists()


def test_local_kills_job_that_ignores_sigterm(local):
    local.write_file("job.sh", "trap '' TERM; sleep 300 & echo $$ $! >>pids; wait")
    process = local.start("x.log", "bash", "job.sh")
    pids = local.wait_for_pids(2)
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate()
    wait_until(lambda: not any(map(is_process_alive, pids)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "usage:"),
        ("JOB=1:2 x.JOB.log", "usage:"),
        ("JOB=0:2 x.JOB.log true", "not a range"),
        ("JOB=1: x.JOB.log true", "not a range"),
        ("JOB=3:2 x.JOB.log true", "is empty"),
        ("JOB=1:2 x.log true", "Put JOB in its name"),
        ("--max-jobs-run 0 x.log true", "at least 1"),
        ("--gpu yes x.log true", "an integer"),
        ("--mem=4G x.log true", "'--mem 4G'"),
        ("--pick some x.log true", "Choose from"),
        ("--mem", "needs a value"),
    ],
)
def test_local_rejects_invalid_arguments(local, arguments, message):
    result = local(*arguments.split())
    assert result.returncode == 2
    assert message in result.stderr
    assert not list(local.directory.iterdir())
