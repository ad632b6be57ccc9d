"""Compare voxmood's pitch track with Praat's, on the speech of a sheet. It needs `utils/setup.sh --praat`."""

import argparse
import itertools
from pathlib import Path

import numpy as np
import parselmouth

from measuring import RATE, iterate_sheet_audio
from voxmood.analysis import pitch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--rows", type=int, default=400, help="the number of rows to use")
    arguments = parser.parse_args()
    pairs = []
    for _, _, samples in itertools.islice(iterate_sheet_audio(arguments.sheet), arguments.rows):
        pitch_hz = pitch.measure_tracks(samples).pitch_hz
        praat = parselmouth.Sound(samples.astype(float), RATE).to_pitch_ac(time_step=pitch.STEP_SECONDS)
        nearest = np.round((praat.xs() * pitch.RATE - pitch.WINDOW / 2) / pitch.STEP).astype(int)
        pairs.append([np.nan_to_num(pitch_hz[nearest.clip(0, len(pitch_hz) - 1)]), praat.selected_array["frequency"]])
    voxmood_hz, praat_hz = np.concatenate(pairs, axis=1)
    is_voiced = (voxmood_hz > 0) & (praat_hz > 0)
    cents = 1200 * np.abs(np.log2(voxmood_hz[is_voiced] / praat_hz[is_voiced]))
    print(f"{len(voxmood_hz)} frames: the same voicing in {np.mean((voxmood_hz > 0) == (praat_hz > 0)):.1%}")
    print(
        f"voiced in both: median difference {np.median(cents):.1f} cents; over 20% apart in {np.mean(cents > 316):.1%}"
    )


if __name__ == "__main__":
    main()
