"""Access to the files that released versions of voxmood wrote. See tests/released/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import xxhash

FIXTURES = Path(__file__).parents[1] / "released"
VERSIONS = ("0.2.0", "0.3.0")
PLACEHOLDER = b"@FOLDER@"
CLIPPED_IDS = ("c", "c1", "c4")  # the speaker, bag and rows of clipped.flac, the only clipped recording


def unpack_archive(archive_name: str, output_directory: Path, version: str = "0.2.0") -> Path:
    """Extract an archive of `version` and the recordings, as if they had been written in `output_directory`."""
    output_directory = output_directory.resolve()
    shutil.copytree(FIXTURES / "recordings", output_directory / "recordings")
    relocated_paths = set()
    with tarfile.open(FIXTURES / version / archive_name) as archive:
        for entry in archive:
            path, content = output_directory / entry.name, archive.extractfile(entry).read()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.replace(PLACEHOLDER, bytes(output_directory)))
            if PLACEHOLDER in content:
                relocated_paths.add(path)
    _update_stamp_sizes(output_directory)
    _update_ownership_digests(output_directory, relocated_paths)
    return output_directory


def _update_stamp_sizes(root: Path) -> None:
    """Correct the file sizes in each stamp under `root`: they depend on the length of the paths in the files."""
    for path in root.rglob(".stamp.json"):
        stamp = json.loads(path.read_text())
        stamp["files"] = {name: (path.parent / name).stat().st_size for name in stamp["files"]}
        path.write_text(json.dumps(stamp, indent=2))


def _update_ownership_digests(root: Path, relocated_paths: set[Path]) -> None:
    """Correct the digests of `relocated_paths` in 0.3.0's ownership records, where "*" matches any content."""
    for path in root.rglob(".voxmood.*.files"):
        record = json.loads(path.read_text())
        for name, digests in record.items():
            if path.parent / name in relocated_paths and digests != ["*"]:
                record[name] = [xxhash.xxh3_128_hexdigest((path.parent / name).read_bytes())[:24]]
        path.write_text(json.dumps(record) + "\n")


def read_records(version: str, file_name: str) -> list[dict]:
    """Return the lines of the JSON Lines file `file_name` of `version`."""
    return [json.loads(line) for line in (FIXTURES / version / file_name).read_text().splitlines()]


def correct_clipping(row: dict[str, str]) -> dict[str, str]:
    """Return a recorded table's `row` without its clipped fraction, and with the flag if it is of clipped.flac.

    0.3.0 estimated up to 0.015 in clean recordings, and its models with a degradation model omitted the flag.
    tests/audio/test_quality.py checks the estimate against known fractions.
    """
    row = {name: cell for name, cell in row.items() if name != "clipped_fraction"}
    if row.get("id", row.get("speaker")) in CLIPPED_IDS and "flags" in row and "clipped" not in row["flags"]:
        row["flags"] = ",".join(filter(None, ["clipped", row["flags"]]))
    return row
