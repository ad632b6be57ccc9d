"""Ownership of output directories: voxmood replaces or deletes only files that it can prove it wrote.

Each *writer* (the lists of a data directory, a stage's output, the score tables) keeps a *record* of its files and
their digests in the directory's `.voxmood.WRITER.files`. Any other file, and any edited file, belongs to the user.

voxmood 0.2.0 kept no records, so they are inferred from its stamps, lists and table headers. These cannot prove that
a file is unedited, so such a file is moved to `.backup/` before it is replaced or deleted.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from voxmood.errors import UserError, format_path, print_message
from voxmood.storage.digests import DigestCache, digest_bytes, digest_file
from voxmood.storage.files import read_json, write_bytes, write_json

PRIVATE_PREFIX = ".voxmood"  # starts the names of voxmood's records, locks, caches and work in progress
BACKUP_DIRECTORY = ".backup"
_ANY_DIGEST = "*"  # in a record: any content matches
_UNVERIFIED = "?"  # in a record: the digest was computed from the existing file, which may have been edited before
_BINARY_SUFFIXES = (".ark", ".safetensors")  # large and not edited by hand, so recorded without a digest
_LEGACY_SCORE_HEADERS = {
    "scores.tsv": "id\tpath\tspeaker\tstatus\tprediction\t",
    "bags.tsv": "bag\tspeaker\tstatus\tprediction\t",
    "speakers.tsv": "speaker\tstatus\tprediction\t",
    "results.tsv": "system\tset\tsubset\tmetric\tvalue\tci_low\tci_high\tn\n",
    "timeline.tsv": "id\tsystem\tstart\tend\tprediction\t",
}

Content = bytes | Path  # the bytes to write, or a finished file to move
Record = dict[str, list[str]]  # by file name: the digests that prove ownership


class OwnedDirectory:
    """One writer's access to the output directory `path`. File names are relative to it."""

    def __init__(self, path: Path, writer: str) -> None:
        self.path, self._writer = path, writer

    @cached_property
    def _records(self) -> dict[str, Record]:
        if not (paths := list(self.path.glob(f"{PRIVATE_PREFIX}.*.files"))):
            return _infer_legacy_records(self.path)
        records: dict[str, Record] = {}  # by writer
        for path in paths:
            with suppress(ValueError):  # a corrupt record proves nothing
                records[path.stem.removeprefix(f"{PRIVATE_PREFIX}.")] = read_json(Record, path)
        return records

    @property
    def record(self) -> Record:
        return self._records.get(self._writer, {})

    @property
    def has_written(self) -> bool:
        return self._writer in self._records

    def check_conflicts(self, names: Iterable[str]) -> None:
        """Raise `UserError` if one of `names` exists but is not in this writer's record. Call it before long work."""
        names = list(names)
        parents = {parent for name in names for parent in (self.path / name).parents[: name.count("/")]}
        conflicts = [name for name in self._filter_existing(names) if name not in self.record]
        conflicts += sorted(str(path) for path in parents if os.path.lexists(path) and not path.is_dir())
        self._reject_conflicts(conflicts, "write", "exists and was not written by this step")

    def check_replaceable(self, files: Mapping[str, Content]) -> None:
        """Raise `UserError` if writing `files` would overwrite a user's file or edit."""
        self.check_conflicts(files)
        modified = [name for name in self._filter_existing(files) if not self._matches_record(name, self.record)]
        edited = [name for name in modified if not _is_prefix(self.path / name, files[name])]
        self._reject_conflicts(edited, "replace", "was modified after voxmood wrote it")

    def replace_files(self, files: Mapping[str, Content]) -> None:
        """Write `files`, and delete this writer's other files. After a conflict, nothing has changed."""
        self.update_files(files, self.record.keys() - files.keys())

    def update_files(self, files: Mapping[str, Content], removed: Set[str] = frozenset()) -> None:
        """Write `files`, and delete the unmodified files in `removed`. The modified ones become the user's."""
        self.check_replaceable(files)
        deleted = [name for name in removed if self._matches_record(name, self.record)]
        self._back_up_unverified(dict.fromkeys(deleted, b"") | dict(files))
        new_record = {name: [_digest_content(name, content)] for name, content in files.items()}
        # Record the old and the new digests first, so that every file is still owned after a kill.
        both_digests = {name: sorted({*self.record.get(name, ()), *new_record[name]}) for name in files}
        self._save_record(self.record | both_digests)
        for name in deleted:
            (self.path / name).unlink(missing_ok=True)
        for name, content in files.items():
            path = self.path / name
            if isinstance(content, Path):
                path.parent.mkdir(parents=True, exist_ok=True)
                content.replace(path)
            elif not path.exists() or path.read_bytes() != content:
                write_bytes(path, content)
        self._save_record({name: digests for name, digests in self.record.items() if name not in removed} | new_record)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty temporary directory. If the block succeeds, its files replace this writer's files."""
        staging_directory = self.path / f"{PRIVATE_PREFIX}.{self._writer}.staged"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
            self.replace_files(list_staged_files(staging_directory))
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def remove_outdated(self, names: Iterable[str]) -> None:
        """Delete the files `names`, which this writer's output invalidates, whichever writer owns them."""
        existing, records = self._filter_existing(sorted(names)), self._records.values()
        conflicts = [name for name in existing if not any(self._matches_record(name, record) for record in records)]
        self._reject_conflicts(conflicts, "delete the outdated", "was modified, or was not written by voxmood")
        self._back_up_unverified(dict.fromkeys(existing, b""))
        for name in existing:
            (self.path / name).unlink(missing_ok=True)

    def reserve_names(self, names: Iterable[str]) -> None:
        """Record `names` as this writer's, for files that another program writes, such as logs."""
        reserved = {name: [_ANY_DIGEST] for name in names}
        self.check_conflicts(reserved)
        self._save_record(self.record | reserved)

    def back_up_unowned(self, names: Iterable[str]) -> None:
        """Move those of `names` that this writer does not own to .backup/, as Kaldi does with old features."""
        for name in self._filter_existing(names):
            if not self._matches_record(name, self.record):
                (self.path / name).rename(prepare_backup_path(self.path, name))

    def _back_up_unverified(self, replacements: Mapping[str, Content]) -> None:
        """Move the unverified files to .backup/, except those whose replacement retains their content."""
        unverified: set[str] = set()
        for record in self._records.values():
            candidates = [name for name in replacements if _UNVERIFIED in record.get(name, ())]
            unverified.update(name for name in candidates if self._matches_record(name, record))
        if names := [name for name in sorted(unverified) if not _is_prefix(self.path / name, replacements[name])]:
            reason = "voxmood 0.2.0 recorded no digests, so edits to its files cannot be detected"
            print_message(f"Moving {_format_names(names)} to {format_path(self.path / BACKUP_DIRECTORY)}: {reason}.")
        for name in names:
            (self.path / name).rename(prepare_backup_path(self.path, name))

    def _filter_existing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path / name)]

    def _matches_record(self, name: str, record: Record) -> bool:
        path, digests = self.path / name, record.get(name, ())
        return path.is_file() and not path.is_symlink() and (_ANY_DIGEST in digests or digest_file(path) in digests)

    def _save_record(self, record: Record) -> None:
        """Save this writer's `record`. The first save also saves the inferred records, since it ends the inference."""
        unsaved = {} if any(self.path.glob(f"{PRIVATE_PREFIX}.*.files")) else dict(self._records)
        if record != self.record:
            unsaved[self._writer] = record
        for writer in unsaved:
            write_json(self.path / f"{PRIVATE_PREFIX}.{writer}.files", unsaved[writer])
        self._records.update(unsaved)

    def _reject_conflicts(self, names: list[str], action: str, cause: str) -> None:
        if names:
            others = f" The same applies to {_format_names(names[1:])}." if names[1:] else ""
            remedy = "Move or delete it and rerun, or choose another output directory."
            raise UserError(f"Cannot {action} {format_path(self.path / names[0])}: the file {cause}.{others} {remedy}")


def get_digest_cache(directory: Path, dry_run: bool = False, name: str = "audio") -> DigestCache:
    """Return the cache in which the output `directory` keeps the digests of its input files."""
    return DigestCache(directory / f"{PRIVATE_PREFIX}.{name}.digests", writable=not dry_run)


def prepare_backup_path(directory: Path, name: str) -> Path:
    """Return `directory`/.backup/`name`, after renaming any existing backup to NAME.1, NAME.2 and so on."""
    path = directory / BACKUP_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path):
        candidates = (path.with_name(f"{path.name}.{number}") for number in count(1))
        path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))
    return path


def list_staged_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory` by relative name, except hidden ones, which are still being written."""
    return {str(path.relative_to(directory)): path for path in sorted(directory.rglob("[!.]*")) if path.is_file()}


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if names[20:] else "")


def _digest_content(name: str, content: Content) -> str:
    if name.endswith(_BINARY_SUFFIXES):
        return _ANY_DIGEST
    return digest_file(content) if isinstance(content, Path) else digest_bytes(content)


def _is_prefix(path: Path, content: Content) -> bool:
    """Return whether the file `path` equals `content` or a truncation of it, so that replacing it loses nothing."""
    new_bytes = content.read_bytes() if isinstance(content, Path) else content
    return path.is_file() and not path.is_symlink() and new_bytes.startswith(path.read_bytes())


def _infer_legacy_records(directory: Path) -> dict[str, Record]:
    """Return the record of each writer for a `directory` that voxmood 0.2.0 wrote."""
    is_experiment = _read_if_exists(directory / "experiment.json").startswith('{"settings":{"corpus":')
    records = {
        "lists": _record_existing(directory, _read_if_exists(directory / ".written_lists").split("\n")),
        "copy": _record_existing(directory, _read_if_exists(directory / ".copied_lists").split("\n")),
        "output": _record_stamped(directory),
        "experiment": _record_existing(directory, ["experiment.json", "fits/list"] if is_experiment else []),
        "scores": _record_existing(directory, _find_legacy_score_files(directory)),
    }
    for step in (lock.stem for lock in directory.glob(".jobs/*.lock")):
        logs = [log for log in directory.glob(f"log/{step}.*.log") if f".jobs/{step}-" in _read_if_exists(log)]
        records[f"{step}-logs"] = {f"log/{log.name}": [_ANY_DIGEST] for log in logs}
    return {writer: record for writer, record in records.items() if record}


def _read_if_exists(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _record_existing(directory: Path, names: Iterable[str]) -> Record:
    """Record the current digests of those of `names` that exist. Binary files need no verification."""
    digests = {name: [digest_file(directory / name)] for name in names if (directory / name).is_file()}
    return {name: digests[name] + ([] if name.endswith(_BINARY_SUFFIXES) else [_UNVERIFIED]) for name in digests}


def _record_stamped(directory: Path) -> Record:
    """Record the files that the stamp lists. One whose size differs from the stamp's was edited, and gets no digest."""
    try:
        sizes = dict(json.loads(_read_if_exists(directory / ".stamp.json"))["files"])
    except ValueError, KeyError, TypeError:
        return {}
    archives = {name: [_ANY_DIGEST] for name in sizes if name.endswith(".ark")}
    record = _record_existing(directory, sizes.keys() - archives)
    return archives | record | {name: [] for name in record if (directory / name).stat().st_size != sizes[name]}


def _find_legacy_score_files(directory: Path) -> list[str]:
    """Return the tables with 0.2.0's headers, and the TextGrids whose tiers are all named after timeline systems."""
    if not (directory / ".cache/all.jsonl").exists():
        return []
    texts = {name: _read_if_exists(directory / name) for name in _LEGACY_SCORE_HEADERS}
    names = [name for name, header in _LEGACY_SCORE_HEADERS.items() if texts[name].startswith(header)]
    systems = {line.split("\t")[1] for line in texts["timeline.tsv"].split("\n") if "\t" in line}
    for path in directory.glob("textgrids/*.TextGrid"):
        tiers = re.findall(r'^        name = "([^" ]*)', _read_if_exists(path), re.MULTILINE)
        if tiers and set(tiers) <= systems:
            names.append(f"textgrids/{path.name}")
    return names
