"""Write small data directories, and check them by the rules of Kaldi's validate_data_dir.sh."""

import os
import subprocess
from pathlib import Path


def write_files(directory: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


def copy_known_tables(source: Path, destination: Path, prefix: str = "") -> Path:
    """Copy only the tables that Kaldi's copy_data_dir.sh copies, and prepend `prefix` to each utterance id."""
    has_segments = (source / "segments").exists()
    files = {}
    for name in ("utt2spk", "wav.scp", *["segments"] * has_segments):
        lines = (source / name).read_bytes().decode().split("\n")[:-1]
        files[name] = "".join(f"{'' if has_segments and name == 'wav.scp' else prefix}{line}\n" for line in lines)
    return write_files(destination, files)


def assert_kaldi_accepts(directory: Path) -> None:
    def read_rows(name):
        return [line.split() for line in (directory / name).read_bytes().splitlines()]

    def is_sorted(name, *options):
        process = subprocess.run(
            ["sort", *options, directory / name], env=os.environ | {"LC_ALL": "C"}, capture_output=True
        )
        return process.stdout == (directory / name).read_bytes()

    names = [name for name in ("utt2spk", "spk2utt", "wav.scp", "segments") if (directory / name).exists()]
    assert all(is_sorted(name, "-u", "-k1,1") for name in names)
    assert is_sorted("utt2spk", "-k2")
    assert read_rows("utt2spk") == [[key, speaker] for speaker, *keys in read_rows("spk2utt") for key in keys]
    keys, speakers, recordings = ([row[0] for row in read_rows(name)] for name in ("utt2spk", "spk2utt", "wav.scp"))
    for name in ("utt2lang", "utt2uniq", "utt2dur", "utt2num_frames", "utt2warp", "spk2gender", "spk2warp"):
        if (directory / name).exists():
            assert [row[0] for row in read_rows(name)] == (speakers if name.startswith("spk") else keys)
    if "segments" in names:
        assert all(len(row) == 4 for row in read_rows("segments"))
        assert [row[0] for row in read_rows("segments")] == keys
        assert all(float(start) < float(end) for _, _, start, end in read_rows("segments"))
        assert sorted({row[1] for row in read_rows("segments")}) == recordings
    else:
        assert recordings == keys
