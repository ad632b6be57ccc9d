"""Time feature and vector extraction on a corpus, and again after two training recordings are added to it."""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from measuring import ROOT, measure_command, read_csv_rows, write_csv_rows

STEPS = ("make_mfcc", "make_vectors")
ADDED_ROW_COUNT = 2


def time_steps(directory: Path, rows: Sequence[Mapping[str, str]]) -> dict[str, float]:
    """Run stage 0 on a sheet of `rows`, then return the seconds that each of `STEPS` takes, and their total."""
    write_csv_rows(directory / "sheet.csv", rows)
    options = ["--source", "sheet.csv", "--target", "score", "--conf", "conf/default.yaml", "--exp", "exp"]
    measure_command(ROOT / "run.sh", *options, "--stop-stage", 0, cwd=directory)
    seconds = {
        step: measure_command(ROOT / f"steps/{step}.sh", "--exp", "exp", cwd=directory).seconds for step in STEPS
    }
    return seconds | {"total": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a CSV sheet of whole recordings, with the columns split and score")
    parser.add_argument("work", type=Path, help="a working directory")
    parser.add_argument("--rows", type=int, default=120, help="the number of training and test rows in the first run")
    arguments = parser.parse_args()
    rows = [row for row in read_csv_rows(arguments.sheet) if row["split"] in ("train", "test")]
    initial_rows = rows[: arguments.rows]
    added_rows = [row for row in rows[arguments.rows :] if row["split"] == "train"][:ADDED_ROW_COUNT]
    if len(added_rows) < ADDED_ROW_COUNT:
        sys.exit(f"{arguments.sheet} needs {ADDED_ROW_COUNT} training rows after row {arguments.rows}. Lower --rows.")
    directory = arguments.work.resolve() / "incremental"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    initial, rerun = time_steps(directory, initial_rows), time_steps(directory, initial_rows + added_rows)
    print(f"{'step':14}{f'{len(initial_rows)} rows s':>12}{f'{ADDED_ROW_COUNT} more s':>12}{'ratio':>8}")
    for step, seconds in initial.items():
        print(f"{step:14}{seconds:12.1f}{rerun[step]:12.1f}{seconds / rerun[step]:7.1f}x")


if __name__ == "__main__":
    main()
