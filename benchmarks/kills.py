"""Kill the demo with SIGKILL at random moments, rerun it each time, and compare with an uninterrupted run."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from measuring import ENVIRONMENT, ROOT, measure_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a working directory")
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    directory, rng = arguments.work.resolve() / "kills", random.Random(0)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    seconds = measure_command(ROOT / "run.sh", "--exp", "reference", cwd=directory).seconds
    stages: list[str] = []
    finished_count = 0
    while True:
        with (directory / "log").open("w") as log:
            command = [str(ROOT / "run.sh"), "--exp", "killed"]
            process = subprocess.Popen(
                command, cwd=directory, env=ENVIRONMENT, stdout=log, stderr=log, start_new_session=True
            )
        try:
            process.wait(rng.uniform(0.01, 0.25) * seconds if len(stages) < arguments.kills else None)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            stages.append(("Stage 0:" + (directory / "log").read_text()).rpartition("Stage ")[2].partition(":")[0])
            continue
        if process.returncode:
            sys.exit(f"a rerun failed:\n{(directory / 'log').read_text()}")
        for name in ("results.tsv", "predictions.tsv", "model/arrays.safetensors"):
            if (directory / "killed" / name).read_bytes() != (directory / "reference" / name).read_bytes():
                sys.exit(f"{name} differs after kills in stages {' '.join(stages)}")
        finished_count += 1
        if len(stages) == arguments.kills:
            break
        shutil.rmtree(directory / "killed")
    print(f"uninterrupted: {seconds:.0f} s. Killed in stages {' '.join(stages)}, over {finished_count} experiments.")
    print("Results, predictions and the model's arrays are identical, byte for byte.")


if __name__ == "__main__":
    main()
