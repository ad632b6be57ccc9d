"""Runs the recipe's scripts in subprocesses, and reads and writes their tables."""

import csv
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"VOXMOOD_PYTHON": sys.executable}

IVECTORS_ONLY = """\
inner_folds: 2
extractors:
  iv: {num_gauss: 8, ivector_dim: 6, num_iters: 3, window: 2}
systems:
  ridge: {input: iv, learner: ridge, alpha: [0.1, 1]}
"""
EVERY_KIND = """\
inner_folds: 2
extractors:
  iv: {num_gauss: 8, ivector_dim: 6, num_iters: 3, window: 2}
vectors:
  statistics: {kind: statistics}
networks:
  dnn: {architecture: dnn, width: 4, size: 0.03, steps: 60, first_snapshot: 50, snapshot_every: 10, snapshots: 2,
        learning_rate: 0.01, chunk_step: 4, members: folds}
systems:
  ridge: {input: iv, learner: ridge, alpha: [0.1, 1]}
  windows: {input: iv, windows: true, pca: 4, learner: glm}
  summary: {input: statistics, learner: svm, kernel: rbf, C: 3}
  present: {input: statistics, predicts: presence, learner: svm}
  gated: {input: iv, pca: 2, learner: glm, gate: present, gate_mode: soft}
  net: {input: dnn, pooling: weighted}
fusions:
  mean: {ridge: 2, windows: 1, summary: 1, net: 1}
final: mean
"""


def build_command(script, *arguments):
    return [str(ROOT / script), *map(str, arguments)]


def run_script(script, *arguments, cwd, status=0, environment=None):
    """Run `script`, assert its exit `status`, and return its merged stdout and stderr."""
    process = subprocess.run(
        build_command(script, *arguments),
        cwd=cwd,
        env=ENVIRONMENT | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert process.returncode == status, process.stdout
    assert "Traceback" not in process.stdout, process.stdout
    return process.stdout


def get_error_message(script, *arguments, cwd):
    """Run a script that must exit with status 2, and return its only error message."""
    (message,) = [
        line for line in run_script(script, *arguments, cwd=cwd, status=2).splitlines() if ": error: " in line
    ]
    return message


def read_tsv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_rows(sheet):
    """Return the rows of `sheet` with absolute paths, so that they can be written to another directory."""
    with sheet.open(newline="") as file:
        return [row | {"path": str(sheet.parent / row["path"])} for row in csv.DictReader(file)]


def write_rows(sheet, rows, drop=()):
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in drop]
    with sheet.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return sheet


def prepare_options(directory, sheet, conf=IVECTORS_ONLY, target="score", exp="exp"):
    """Write `conf` to `directory`/conf.yaml, and return the options for run.sh in that directory."""
    (directory / "conf.yaml").write_text(conf)
    return ["--corpus", "sheet", "--source", sheet, "--target", target, "--conf", "conf.yaml", "--exp", exp]


def read_metric(exp, system, metric, set_name="test", subset="all"):
    """Return one value of `exp`/results.tsv."""
    key = {"system": system, "set": set_name, "subset": subset, "metric": metric}
    (row,) = [row for row in read_tsv(exp / "results.tsv") if row.items() >= key.items()]
    return float(row["value"])


def parse_stages_with_work(output):
    """Return the numbers of the stages for which the `output` of run.sh lists stale targets."""
    stages, current_stage = set(), None
    for line in output.splitlines():
        if "Stage " in line:
            current_stage = int(line.split("Stage ")[1].split(":")[0])
        elif "To do:" in line:
            stages.add(current_stage)
    return stages
