"""Time UBM and T training on a corpus, and on its features listed ten times."""

import argparse
import shutil
from pathlib import Path

from measuring import ROOT, make_wav_data_dir, measure_command
from voxmood.formats.kaldi.tables import read_table, write_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a sheet of utterances")
    parser.add_argument("work", type=Path, help="a working directory")
    arguments = parser.parse_args()
    directory = arguments.work.resolve() / "scaling"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(make_wav_data_dir(arguments.sheet, arguments.work), directory / "1")
    measure_command(ROOT / "steps/make_mfcc.sh", "1", cwd=directory)
    for name in ("feats.scp", "vad.scp"):
        table = read_table(directory / "1" / name)
        repeated = {f"{copy}-{key}": specifier for copy in range(10) for key, specifier in table.items()}
        write_table(directory / "10" / name, repeated)
    shutil.copy(directory / "1/frame_shift", directory / "10")
    totals = []
    for size in ("1", "10"):
        ubm = measure_command(ROOT / "steps/train_ubm.sh", size, 64, f"ubm{size}", cwd=directory)
        extractor = measure_command(
            ROOT / "steps/train_ivector_extractor.sh", f"ubm{size}", size, f"t{size}", cwd=directory
        )
        totals.append(ubm.seconds + extractor.seconds)
        for name, usage in (("UBM", ubm), ("T", extractor)):
            print(f"{size:>2}x {name:3} {usage.seconds:6.1f} s {usage.peak_mb:5.0f} MB")
    print(f"ten times the audio took {totals[1] / totals[0]:.1f} times as long")


if __name__ == "__main__":
    main()
