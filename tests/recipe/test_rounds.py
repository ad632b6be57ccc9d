"""How run.sh and the steps launch jobs: launcher selection, rerunnable logs, relaunches, signals and threads."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from helpers.in_process import run_in_process
from helpers.launching import LOCAL_LAUNCHER, copy_recipe, write_launcher, write_script
from helpers.lists import assert_kaldi_accepts, write_files
from helpers.recipe import ROOT, get_error_message, prepare_options, read_rows, run_script
from helpers.small_study import STATISTICS_ONLY, read_small_rows, write_small_sheet
from voxmood.commands.experiment_stage import STAGE_SCRIPTS
from voxmood.formats.kaldi.archives import ArchiveReader
from voxmood.formats.kaldi.tables import read_table

# A step that parses --cmd as the real steps do, and passes only its own name to that launcher.
STUB_STEP = """\
. "$VOXMOOD_ROOT/utils/step.sh"
parse_options cmd "$@"
$cmd "$(basename "$0" .sh)"
"""


@pytest.fixture(scope="module")
def small_sheet(tmp_path_factory):
    return write_small_sheet(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def stub_recipe(tmp_path_factory):
    """A copy of the recipe whose stage 0 does nothing, and whose other steps are STUB_STEP."""
    recipe = copy_recipe(tmp_path_factory.mktemp("stubs"))
    for name in ("local/prepare_sheet.sh", "steps/make_fits.sh"):
        write_script(recipe / name, ":")
    for name in STAGE_SCRIPTS:
        write_script(recipe / f"steps/{name}.sh", STUB_STEP)
    return recipe


def write_wav_scp(data_directory, rows, entry_format="{path}"):
    lines = [f"u{i} {entry_format.format(path=row['path'], i=i)}\n" for i, row in enumerate(rows)]
    write_files(data_directory, {"wav.scp": "".join(lines)})


def run_logged_command(log, cwd):
    """Run the command in the first line of `log`, and return its standard output."""
    logged_command = log.read_text().splitlines()[0].removeprefix("# ")
    process = subprocess.run(["bash", "-c", logged_command], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_files(directory, excluded=(".voxmood",)):
    """Return the content of each file by its relative path, except under directories with `excluded` names."""
    paths = [path for path in directory.rglob("*") if path.is_file() and set(excluded).isdisjoint(path.parts)]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_arrays(scp):
    return {key: ArchiveReader().read_array(specifier) for key, specifier in read_table(scp).items()}


@pytest.mark.parametrize("script", sorted((ROOT / "steps").iterdir()), ids=lambda path: path.name)
def test_step_help_shows_inputs_outputs_and_existing_python_files(script):
    text = script.read_text()
    assert all(f"\n# {heading}" in text for heading in (f"usage: steps/{script.name}", "Reads:", "Writes:"))
    python_line = re.search(r"# Python: pysrc/voxmood/(\S+\.py.*)", text)[1]
    assert [p for p in re.findall(r"[\w/]+(?:\.py|/)", python_line) if not (ROOT / "pysrc/voxmood" / p).exists()] == []
    assert f'$cmd JOB=1:"$nj" "$logs/{script.stem}.JOB.log"' in text or "no jobs" in text


def test_source_files_do_not_use_pickle():
    assert not [
        path for path in (ROOT / "pysrc").rglob("*.py") if re.search(r"pickle|torch\.(save|load)\(", path.read_text())
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_gpu_stages"),
    [
        ("", [6]),
        ("--vectors extra=vectors.csv", [6]),
        ("--vectors extra=encoder", [5, 6, 9, 10]),
        ("--set vectors.extra.encoder=openai/whisper-base", [5, 6, 9, 10]),
        ("--device cuda", [2, 3, 4, 6, 9, 10]),
    ],
    ids=["default", "vector file", "encoder directory", "encoder in configuration", "cuda"],
)
def test_run_sends_only_gpu_stages_to_gpu_cmd(arguments, expected_gpu_stages, stub_recipe, small_sheet, tmp_path):
    write_files(tmp_path, {"vectors.csv": "", "encoder/config.json": "{}", "exp/RESULTS": ""})
    write_script(tmp_path / "record", 'echo "$2 $1" >>launches')
    launchers = ["--cmd", "./record cpu", "--gpu-cmd", "./record gpu"]
    run_script(
        stub_recipe / "run.sh", *prepare_options(tmp_path, small_sheet), *launchers, *arguments.split(), cwd=tmp_path
    )
    assert (tmp_path / "launches").read_text().splitlines() == [
        f"{step} {'gpu' if stage in expected_gpu_stages else 'cpu'}" for stage, step in enumerate(STAGE_SCRIPTS, 1)
    ]


def test_run_starts_no_python_for_stage_without_targets(small_sheet, tmp_path):
    python = write_script(tmp_path / "python", f'echo "$4 $5" >>calls; exec {shlex.quote(sys.executable)} "$@"')
    arguments = [*prepare_options(tmp_path, small_sheet, STATISTICS_ONLY), "--nj", 1, "--stop-stage", 7]
    output = run_script("run.sh", *arguments, cwd=tmp_path, environment={"VOXMOOD_PYTHON": str(python)})
    assert re.findall(r"Stage (\d+): .*\n  Skipped", output) == ["2", "3", "4", "6", "7"]
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call.split()[0] for call in calls[:3]] == ["settings", "prepare", "make_fits"]
    assert calls[3:] == ["plan make_mfcc"] * 2 + ["plan make_vectors"] * 2  # before and during the only round


def test_logged_command_reruns_its_job_and_changes_no_file(small_sheet, tmp_path):
    run_script("run.sh", *prepare_options(tmp_path, small_sheet, exp="my exp"), "--nj", 1, cwd=tmp_path)
    run_script("steps/score.sh", "--nj", 1, "my exp/model", read_small_rows()[0]["path"], "out", cwd=tmp_path)
    before, logs = read_files(tmp_path), sorted(tmp_path.glob("*/log/*.1.log"))
    assert len(logs) == 9
    for log in logs:
        titles = re.findall(r"^(?:my exp|out)\b.*", log.read_text(), re.MULTILINE)
        assert titles
        assert set(titles) <= set(run_logged_command(log, tmp_path).split("\n"))
    assert [name for name, content in read_files(tmp_path).items() if before[name] != content] == []
    assert "Every stage is up to date" in run_script("run.sh", "--exp", "my exp", cwd=tmp_path)


@pytest.mark.parametrize("lost_files", ["*.ark", "*"])
def test_logged_command_restores_lost_files_from_any_directory(lost_files, tmp_path):
    write_wav_scp(tmp_path / "data", read_small_rows()[:6])
    run_script("steps/make_mfcc.sh", "--nj", 2, "data", cwd=tmp_path)
    run_script("steps/train_ubm.sh", "data", 2, "ubm", cwd=tmp_path)
    excluded, tables = (".voxmood", ".voxmood.cache"), ("data/feats.scp", "data/vad.scp")
    before, expected_arrays = read_files(tmp_path, excluded), [read_arrays(tmp_path / name) for name in tables]
    for path in [*(tmp_path / "data/.voxmood.cache").glob(lost_files), tmp_path / "ubm/final.dubm"]:
        path.unlink()
    for log in [*sorted(tmp_path.glob("data/log/*.log")), tmp_path / "ubm/log/train_ubm.1.log"]:
        run_logged_command(log, "/")
    after = read_files(tmp_path, excluded)
    assert after.keys() == before.keys()
    # Restored cache segments have new names, which changes the scp tables and the records of their digests.
    records = ("data/.voxmood.output.files", "data/.stamp.json", "ubm/.stamp.json")
    assert {name for name in after if after[name] != before[name]} <= {*tables, *records}
    np.testing.assert_equal([read_arrays(tmp_path / name) for name in tables], expected_arrays)
    assert "Up to date" in run_in_process("steps/make_mfcc.sh", "data", cwd=tmp_path)
    assert "Up to date" in run_in_process("steps/train_ubm.sh", "data", 2, "ubm", cwd=tmp_path)


def test_steps_run_standalone_on_sets_of_a_fit_through_symlink(small_sheet, tmp_path):
    run_in_process("run.sh", *prepare_options(tmp_path, small_sheet), "--stop-stage", 3, cwd=tmp_path)
    steps, fit = tmp_path / "linked_steps", tmp_path / "exp/fits/main"
    steps.symlink_to(ROOT / "steps")
    assert_kaldi_accepts(fit / "data/test")
    run_script(steps / "train_ubm.sh", fit / "data/train", 8, "ubm", cwd=tmp_path)
    assert (tmp_path / "ubm/final.dubm").read_bytes() == (fit / "ubm/mfcc-8/final.dubm").read_bytes()
    run_script(steps / "extract_ivectors.sh", "--nj", 1, fit / "extractor/iv", fit / "data/test", "iv", cwd=tmp_path)
    assert read_table(tmp_path / "iv/ivector.scp").keys() == read_table(fit / "data/test/utt2spk").keys()


@pytest.mark.parametrize(
    "interruption",
    [
        "kill -TERM $$",  # the command's shell
        "sh -c 'head -c 60000 {path}; kill -TERM $$' | cat",  # one program of a pipeline, part way through the file
        "exit 255",  # a program that catches the signal, as FFmpeg does
    ],
)
def test_signal_to_pipe_fails_task_and_not_recording(interruption, sheet, tmp_path):
    pipe = f"if [ {{i}} = 1 ] && mkdir once; then {interruption}; else cat {{path}}; fi |"
    write_wav_scp(tmp_path / "data", read_rows(sheet)[:3], pipe)
    run_script("steps/make_mfcc.sh", "--nj", 1, "data", cwd=tmp_path)
    assert not read_table(tmp_path / "data/failed")
    assert (tmp_path / "once").exists()
    assert len(read_table(tmp_path / "data/feats.scp")) == 3


def test_job_at_time_limit_releases_task_to_later_jobs_and_launches(sheet, tmp_path):
    # Each job gets SIGTERM in its second task, and the launcher runs one job at a time.
    pipe = "if ! mkdir seen.$PPID; then kill -TERM $PPID; fi; cat {path} |"
    write_wav_scp(tmp_path / "data", read_rows(sheet)[:6], pipe)
    output = run_script(
        "steps/make_mfcc.sh", "--nj", 4, "--cmd", "utils/local.sh --max-jobs-run 1", "data", cwd=tmp_path
    )
    assert re.findall(r"(\d of \d) tasks did not finish. The jobs made progress", output) == ["2 of 6"]
    assert len(read_table(tmp_path / "data/feats.scp")) == 6


def test_step_terminates_waiting_launcher_once_all_tasks_are_done(tmp_path):
    write_wav_scp(tmp_path / "data", read_small_rows()[:2])
    launcher = write_launcher(
        tmp_path,
        f"trap 'touch cancelled; exit 143' TERM; {LOCAL_LAUNCHER} JOB=1:1 \"${{@:2}}\"\n"
        "for _ in {1..600}; do sleep 0.1; done",
    )
    output = run_script("steps/make_mfcc.sh", "--nj", 2, *launcher, "data", cwd=tmp_path)
    assert (tmp_path / "cancelled").exists()
    assert "did not finish" not in output
    assert len(read_table(tmp_path / "data/feats.scp")) == 2


@pytest.mark.parametrize(
    ("allocation", "launch_command", "expected_threads"),
    [
        ({}, f"exec {LOCAL_LAUNCHER} --num-threads 3", "3 for the job, 3 for"),
        (
            {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "997"},
            f"exec {LOCAL_LAUNCHER}",
            r"(?!997)\d+ for the job, 1 for",
        ),
        ({"SLURM_JOB_ID": "7"}, f"SLURM_JOB_ID=8 SLURM_CPUS_PER_TASK=3 exec {LOCAL_LAUNCHER}", "3 for the job, 3 for"),
    ],
    ids=["num-threads option", "shared allocation", "separate allocation"],
)
def test_job_uses_its_allocated_thread_count(allocation, launch_command, expected_threads, tmp_path):
    write_wav_scp(tmp_path / "data", read_small_rows()[:2])
    launcher = write_launcher(tmp_path, f'unset OMP_NUM_THREADS; {launch_command} "$@"')
    run_script("steps/make_mfcc.sh", "--nj", 2, *launcher, "data", cwd=tmp_path, environment=allocation)
    assert re.search(f"threads: {expected_threads}", (tmp_path / "data/log/make_mfcc.1.log").read_text())


def test_run_warns_once_if_file_system_has_no_locks(small_sheet, tmp_path):
    write_script(tmp_path / "bin/flock", "echo 'flock: 10: No locks available' >&2; exit 71")
    arguments = [*prepare_options(tmp_path, small_sheet), "--nj", 1, "--stop-stage", 2]
    output = run_script("run.sh", *arguments, cwd=tmp_path, environment={"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"})
    assert output.count("does not support locks (flock: 10: No locks available)") == 1


def test_run_rejects_accumulates_or_overrides_repeated_option(sheet, tmp_path):
    arguments = [*prepare_options(tmp_path, sheet), "--stop-stage", 0]
    assert "--seed is given twice" in get_error_message("run.sh", *arguments, "--seed", 1, "--seed", 2, cwd=tmp_path)
    (tmp_path / "options.sh").write_text("seed=1\nconfounds=gender\n")
    arguments += ["--config", "options.sh", "--seed", 2, "--confounds", "level", "--confounds", "age"]
    run_script("run.sh", *arguments, cwd=tmp_path)
    assert '"seed":2' in (saved := (tmp_path / "exp/experiment.json").read_text())
    assert '"confounds":["level","age"]' in saved
