"""utils/slurm.sh with fake Slurm commands, for conditions that are slow or impossible to produce on a real cluster."""

import os

import pytest

from helpers.launching import Launcher, write_script

# Runs the array synchronously. If the file `node.sh` exists, it is sourced instead of running each task.
SBATCH = r"""
printf '%s\n' "$@" >>sbatch.arguments
for word; do
  case $word in
  --array=*) last=${word#*-*-*-} ;;
  --output=*) output=${word#*=} ;;
  esac
done
script=${*: -2:1} offset=${*: -1}
run() { env -i PATH="$PATH" SLURM_ARRAY_JOB_ID=77 SLURM_ARRAY_TASK_ID=$task bash "$script" "$offset"; }
for task in $(seq 0 "${last%\%*}"); do
  state=COMPLETED
  if [ -f node.sh ]; then . ./node.sh; else run; fi >"${output/\%A_\%a/77_$task}" 2>&1
  [ -z "$state" ] || echo "77 $task $state None" >>queue
done
echo '77;cluster'
"""
SQUEUE = """
if [ -e outage ]; then rm outage; echo 'Unable to contact slurm controller' >&2; exit 1; fi
touch queue; cat queue
"""
SCONTROL = "printf 'MaxArraySize = 1001\nSchedulerParameters = max_array_tasks=4\n'"


@pytest.fixture
def slurm(tmp_path):
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "VOXMOOD_PATIENCE": "1"}
    for name, body in {"sbatch": SBATCH, "squeue": SQUEUE, "scontrol": SCONTROL, "scancel": ":"}.items():
        write_script(tmp_path / "bin" / name, body)
    return Launcher("slurm.sh", tmp_path, variables)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("state=OUT_OF_MEMORY", "ran out of memory"),
        ("run; state=OUT_OF_MEMORY", "ran out of memory"),
        ("echo 'error: Detected 1 oom_kill event in StepId=77.batch'; state=", "ran out of memory"),
        ("state=TIMEOUT", "ran out of time"),
        ("echo '*** JOB 77 CANCELLED AT 12:00 DUE TO TIME LIMIT ***'; state=FAILED", "ran out of time"),
        ("state=NODE_FAIL", "NODE_FAIL"),
        ("run; state=TIMEOUT", "ran out of time"),
        ("run; state=CANCELLED", "was cancelled"),
        ("run; state=PREEMPTED", "PREEMPTED"),
        ("state=COMPLETED", "left no exit status"),
    ],
)
def test_slurm_reports_failure_cause_in_message_and_log(slurm, node, message):
    slurm.write_file("node.sh", node)
    result = slurm("x.log", "true")
    assert result.returncode == 1
    assert message in result.stderr
    assert message in slurm.read_file("x.log").splitlines()[-1]


def test_slurm_ignores_status_files_of_earlier_launch(slurm):
    assert slurm("JOB=1:2", "JOB.log", "test", "JOB", "=", "1").returncode == 1
    slurm.write_file("node.sh", "state=CANCELLED")
    assert "2 of 2 jobs failed" in slurm("JOB=1:2", "JOB.log", "true").stderr


def test_slurm_waits_for_delayed_status_file(slurm):
    slurm.environment["VOXMOOD_PATIENCE"] = "60"
    slurm.write_file("node.sh", "(sleep 1; run) &")
    assert slurm("x.log", "touch", "result").returncode == 0
    assert (slurm.directory / "result").exists()


def test_slurm_retries_during_controller_outage(slurm):
    result = slurm("x.log", "touch", "outage")
    assert result.returncode == 0
    assert "Trying again" in result.stderr


def test_slurm_submits_nothing_if_initial_squeue_fails(slurm):
    slurm.write_file("outage", "")
    assert "Unable to contact" in slurm("x.log", "true").stderr
    assert not (slurm.directory / "sbatch.arguments").exists()


def test_slurm_respects_max_array_tasks(slurm):
    assert slurm("--gpu", "2", "JOB=1:6", "out/JOB/x.log", "echo", "JOB", ">>ran").returncode == 0
    assert slurm.read_file("ran").split() == list("123456")
    arguments = slurm.read_file("sbatch.arguments").split()
    assert [word for word in arguments if word.startswith("--array")] == ["--array=0-3", "--array=0-1"]
    assert arguments.count("--gres=gpu:2") == 2


@pytest.mark.parametrize(("slurm_clusters", "status"), [("", 2), ("home", 2), ("other", 0)])
def test_slurm_rejects_sbatch_clusters_without_slurm_clusters(slurm, slurm_clusters, status):
    slurm.environment |= {"SBATCH_CLUSTERS": "other", "SLURM_CLUSTERS": slurm_clusters}
    result = slurm("x.log", "true")
    assert result.returncode == status
    assert ("SBATCH_CLUSTERS" in result.stderr and "export SLURM_CLUSTERS=other" in result.stderr) == bool(status)
    assert (slurm.directory / "sbatch.arguments").exists() != bool(status)


@pytest.mark.parametrize(
    "limit",
    [
        "QOSMaxSubmitJobPerUserLimit",
        "QOSGrpSubmitJobsLimit",
        "AssocMaxSubmitJobLimit",
        "AssocGrpSubmitJobsLimit",
        "MaxSubmitJobsPerAccount",
        "",
    ],
)
def test_slurm_reports_submit_limit_with_remedy(slurm, limit):
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    slurm.write_file("bin/sbatch", f'#!/bin/sh\nprintf "sbatch: error: %s\\n" {limit} "{policy}" >&2; exit 1')
    result = slurm("JOB=1:3", "JOB.log", "true")
    *sbatch_lines, launcher_line = result.stderr.splitlines()
    assert result.returncode == 2
    assert policy in sbatch_lines[-1]
    assert all(
        fragment in launcher_line for fragment in (limit, "submit limit", "MaxSubmitJobs", "error: 3 ", "Lower --nj")
    )


def test_slurm_reads_configuration_in_kaldi_syntax(slurm):
    slurm.write_file(
        "conf/slurm.conf",
        "\ufeff# site settings\r\n\r\ncommand sbatch --comment='two words'  # why\r\n"
        "option mem=* --mem-per-cpu $0M\noption num_threads=* -c $0\noption num_threads=1\n"
        "default mem=1\ndefault gpu=0\noption gpu=* -G $0\noption gpu=0 -pshared",
    )
    assert slurm("--mem", "5;0", "--num-threads", "1", "x.log", "true").returncode == 0
    arguments = slurm.read_file("sbatch.arguments").splitlines()
    translated = arguments[: arguments.index("--parsable")]
    assert sorted(translated) == ["--comment=two words", "--mem-per-cpu", "-pshared", "5;0M"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("command sbatch", "has no rule for --mem 1G"),
        ("option mem=* --mem $0", "has no command"),
        ("command sbatch\nopton mem=*", "line 2"),
        ("command sbatch 'open", "quotes"),
        ("command sbatch -M other\noption mem=*", "SLURM_CLUSTERS"),
        ("command sbatch --cluster=other\noption mem=*", "SLURM_CLUSTERS"),
        ("command sbatch --wait\noption mem=*", "gives sbatch --wait"),
        ("command absent-sbatch\noption mem=*", "not on PATH"),
        (None, "cannot read my.conf"),
    ],
)
def test_slurm_rejects_invalid_configuration(slurm, config, message):
    if config:
        slurm.write_file("my.conf", config)
    result = slurm("--config", "my.conf", "--mem", "1G", "x.log", "true")
    assert result.returncode == 2
    assert message in result.stderr


def test_slurm_prints_usage_without_arguments(slurm):
    assert slurm().stderr.startswith("usage:")
