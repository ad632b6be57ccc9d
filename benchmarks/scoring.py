"""Time default training, scoring a corpus against openSMILE's eGeMAPS, and scoring short, long and many files."""

import argparse
import itertools
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import soundfile

from measuring import RATE, ROOT, ResourceUsage, iterate_sheet_audio, measure_command
from voxmood.corpora.sheet import read_sheet
from voxmood.runtime import count_cores

OPENSMILE_CODE = """
import multiprocessing, sys, opensmile, soundfile
smile = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02, opensmile.FeatureLevel.Functionals)
def extract(path):
    return smile.process_signal(*soundfile.read(path, dtype="float32")).shape
with multiprocessing.get_context("fork").Pool(int(sys.argv[1])) as pool:
    pool.map(extract, sys.argv[2:], chunksize=1)
"""
SHORT_SAMPLES = int(1.5 * RATE)


def write_inputs(sheet: Path, directory: Path) -> None:
    """Write the files to score, cut from the speech of `sheet` and repeated as needed. No two files are identical."""
    speech = np.concatenate([samples for _, _, samples in itertools.islice(iterate_sheet_audio(sheet), 60)])
    directory.mkdir(parents=True)
    soundfile.write(directory / "short.wav", speech[: 4 * RATE], RATE)
    for hours in (0.3, 3):
        soundfile.write(directory / f"{hours}h.wav", np.resize(speech, round(hours * 3600 * RATE)), RATE)
    starts = np.linspace(0, len(speech) - SHORT_SAMPLES, 50_000).astype(int)
    for index, start in enumerate(starts):
        (subdirectory := directory / "many" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        soundfile.write(subdirectory / f"{index}.wav", speech[start : start + SHORT_SAMPLES], RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a sheet of whole recordings, with a score column")
    parser.add_argument("work", type=Path, help="a working directory with 3 GB free")
    parser.add_argument("--opensmile", metavar="PYTHON", help="the interpreter of an environment with opensmile")
    arguments = parser.parse_args()
    work, inputs = arguments.work.resolve(), arguments.work.resolve() / "scoring"
    if not inputs.exists():
        # A separate process, because a child's peak memory is at least its parent's size at the fork.
        (writer := multiprocessing.Process(target=write_inputs, args=(arguments.sheet, inputs))).start()
        writer.join()

    shutil.rmtree(work / "trained", ignore_errors=True)
    options = ["--source", arguments.sheet.resolve(), "--target", "score", "--exp", "trained"]
    training = measure_command(ROOT / "run.sh", *options, cwd=work)
    print(f"{'run.sh on the sheet':28} {training.seconds:7.1f} s {training.peak_mb:6.0f} MB", flush=True)

    def time_scoring(title: str, source: Path) -> ResourceUsage:
        shutil.rmtree(work / "out", ignore_errors=True)
        usage = measure_command(
            ROOT / "steps/score.sh", "trained/model", source, "out", cwd=work, allowed_statuses=(0, 3)
        )
        print(f"{title:28} {usage.seconds:7.1f} s {usage.peak_mb:6.0f} MB", flush=True)
        return usage

    scoring = time_scoring("the sheet", arguments.sheet.resolve())
    shutil.rmtree(work / "out")
    measures = measure_command(ROOT / "steps/export_features.sh", arguments.sheet.resolve(), "out", cwd=work)
    print(f"{'named measures of the sheet':28} {measures.seconds:7.1f} s {measures.peak_mb:6.0f} MB", flush=True)
    if arguments.opensmile:
        paths = [row.source.location for row in read_sheet(arguments.sheet) if row.source]
        opensmile = measure_command(
            arguments.opensmile, "-c", OPENSMILE_CODE, count_cores(), *paths, cwd=work, variables={"OMP_NUM_THREADS": 1}
        )
        ratio = opensmile.seconds / scoring.seconds
        print(f"{'openSMILE on the sheet':28} {opensmile.seconds:7.1f} s, {ratio:.1f} times scoring")
        print(f"{'':28} {'':9}  {opensmile.seconds / measures.seconds:.1f} times the named measures")
    time_scoring("one file of 4 s", inputs / "short.wav")
    time_scoring("one file of 18 min", inputs / "0.3h.wav")
    time_scoring("one file of 3 h", inputs / "3h.wav")
    time_scoring("5,000 files of 1.5 s", inputs / "many/0")
    time_scoring("50,000 files of 1.5 s", inputs / "many")


if __name__ == "__main__":
    main()
