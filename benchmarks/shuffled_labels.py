"""Measure how often the verdict falsely claims success when the labels are shuffled between speakers."""

import argparse
import random
import statistics
from pathlib import Path

from measuring import ROOT, measure_command, read_csv_rows, read_metrics, write_csv_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a CSV sheet with one score for each speaker")
    parser.add_argument("target")
    parser.add_argument("work", type=Path, help="a working directory")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    directory, target = arguments.work.resolve() / "shuffled", arguments.target
    directory.mkdir(parents=True, exist_ok=True)
    rows = read_csv_rows(arguments.sheet)
    labels = {row["speaker"]: row[target] for row in rows}
    success_count, ratios = 0, []
    for seed in range(arguments.seeds):
        shuffled = dict(zip(labels, random.Random(seed).sample(list(labels.values()), len(labels)), strict=True))
        write_csv_rows(directory / "sheet.csv", [row | {target: shuffled[row["speaker"]]} for row in rows])
        options = ["--source", "sheet.csv", "--target", target, "--exp", "exp"]
        measure_command(ROOT / "run.sh", *options, cwd=directory)
        metrics = read_metrics(directory / "exp")
        set_name = "test" if ("final", "test", "rmse") in metrics else "cv"
        ratios.append(metrics["final", set_name, "rmse"] / metrics["baseline-mean", set_name, "rmse"])
        success_count += "Verdict: final is better" in (directory / "exp/RESULTS").read_text()
    print(f"success claimed in {success_count} of {len(ratios)} shuffles")
    print(f"final's RMSE over the training mean's: mean {statistics.mean(ratios):.4f}, worst {max(ratios):.4f}")


if __name__ == "__main__":
    main()
