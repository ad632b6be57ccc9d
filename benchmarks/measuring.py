"""Helpers for the benchmarks: timing of whole commands, and preparation of their inputs from a sheet."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from voxmood.analysis.graph import group_by_recording
from voxmood.audio.recording import cut_segment, load_recording
from voxmood.corpora.sheet import read_sheet
from voxmood.data.utterances import Utterance
from voxmood.formats.kaldi.tables import assign_keys, write_table
from voxmood.formats.spreadsheets import read_tsv

ROOT = Path(__file__).resolve().parents[1]
RATE = 16000
# Some machines pin OpenBLAS to an old kernel. Both sides of a comparison run without these variables.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process


def measure_command(
    *command: object, cwd: Path, allowed_statuses: tuple[int, ...] = (0,), variables: Mapping[str, object] | None = None
) -> ResourceUsage:
    """Run `command` with the additional environment `variables`. Exit with its log if it fails."""
    environment = ENVIRONMENT | {name: str(value) for name, value in (variables or {}).items()}
    os.sync()  # so that flushing the previous command's files is not timed
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        argv = list(map(str, command))
        process = subprocess.Popen(argv, cwd=cwd, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in allowed_statuses:
            log.seek(0)
            sys.exit(f"{' '.join(argv)} failed:\n{log.read()[-2000:]}")
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss / 1024)


def iterate_sheet_audio(sheet: Path) -> Iterator[tuple[str, Utterance, np.ndarray]]:
    """Yield the key, row and samples at `RATE` Hz of each row of `sheet`."""
    for segments in group_by_recording(assign_keys(read_sheet(sheet))):
        first = next(iter(segments.values()))
        assert first.source
        recording = load_recording(first.source, RATE, first.channel)
        for key, row in segments.items():
            yield key, row, cut_segment(recording, row.start, row.end)


def make_wav_data_dir(sheet: Path, directory: Path) -> Path:
    """Return a data directory that lists the rows of `sheet` as 16-bit WAV files. An existing one is reused."""
    if not (directory / "lists/wav.scp").exists():
        (directory / "wav").mkdir(parents=True, exist_ok=True)
        speakers = {}
        for key, row, samples in iterate_sheet_audio(sheet):
            soundfile.write(directory / f"wav/{key}.wav", samples.clip(-1, 1), RATE, "PCM_16")
            speakers[key] = row.speaker
        write_table(directory / "lists/utt2spk", speakers)
        write_table(directory / "lists/wav.scp", {key: directory.resolve() / f"wav/{key}.wav" for key in speakers})
    return directory / "lists"


def read_csv_rows(sheet: Path) -> list[dict[str, str]]:
    """Return the rows of the CSV file `sheet`, with absolute paths in the column `path`."""
    with sheet.open(newline="") as file:
        return [row | {"path": str(sheet.resolve().parent / row["path"])} for row in csv.DictReader(file)]


def write_csv_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_metrics(exp: Path) -> dict[tuple[str, str, str], float]:
    """Return the values of the subset `all` in the results of `exp`, by system, set and metric."""
    rows = [row for row in read_tsv(exp / "results.tsv") if row["subset"] == "all"]
    return {(row["system"], row["set"], row["metric"]): float(row["value"]) for row in rows}
