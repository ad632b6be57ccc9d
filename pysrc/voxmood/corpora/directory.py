"""Read a directory tree of recordings that has no sheet."""

import os
from collections import deque
from pathlib import Path

from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError, print_message

_AUDIO_EXTENSIONS = (
    "wav wave bwf w64 rf64 flac mp3 mp2 mpga ogg oga opus spx weba m4a m4b qta aac adts wma amr awb 3ga aif aiff aifc "
    "au caf sph nist mka ac3 wv ape dss ds2"
)
_VIDEO_EXTENSIONS = "mp4 m4v mov mkv webm avi wmv mpg mpeg mts m2ts ts flv 3gp 3gpp 3g2 ogv asf"
_VIDEO_SUFFIXES = frozenset(f".{name}" for name in _VIDEO_EXTENSIONS.split())
MEDIA_SUFFIXES = _VIDEO_SUFFIXES | {f".{name}" for name in _AUDIO_EXTENSIONS.split()}


def make_file_utterance(path: Path, utterance_id: str) -> Utterance:
    """Return an utterance that spans the whole file at `path`. A video file also fills the `video` column."""
    location = str(path.absolute())
    columns = {"video": location} if path.suffix.lower() in _VIDEO_SUFFIXES else {}
    # Opening a named pipe would block indefinitely.
    problem = "it is not a regular file" if os.path.exists(path) and not os.path.isfile(path) else ""
    return Utterance(utterance_id, AudioSource(location), columns=columns, origin=str(path), problem=problem)


def read_directory(root: Path) -> list[Utterance]:
    """Return an utterance for each audio or video file below `root`, sorted by id, which is the relative path."""
    utterances, skipped, visited, pending = [], [], set(), deque([""])
    while pending:
        prefix = pending.popleft()
        directory = root / prefix
        try:
            status = directory.stat()
            if (status.st_dev, status.st_ino) in visited:
                skipped.append(prefix)
                continue
            visited.add((status.st_dev, status.st_ino))
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            source, problem = AudioSource(str(directory.absolute())), f"the directory can't be read: {error.strerror}"
            utterances.append(Utterance(prefix or ".", source, origin=str(directory), problem=problem))
            continue
        for entry in entries:
            name, is_directory = prefix + entry.name, os.path.isdir(entry)
            if entry.name.startswith("."):  # such as .git, and macOS's ._name.wav
                skipped.append(name)
            elif is_directory and entry.is_symlink():  # visited last, so that ids use a directory's real name
                pending.append(f"{name}/")
            elif is_directory:
                pending.appendleft(f"{name}/")
            elif os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES:
                utterances.append(make_file_utterance(root / name, name))
            else:
                skipped.append(name)

    examples = ", ".join(sorted(skipped)[:3])
    if not utterances:
        contents = f"only files such as {examples}" if skipped else "and is empty"
        raise UserError(f"{root} contains no audio or video file, {contents}. Give another directory, or a sheet.")
    if skipped:
        reasons = "not audio or video, hidden, or links to a directory already read"
        print_message(f"{root}: skipped {len(skipped)} other files ({reasons}), such as {examples}")
    return sorted(utterances, key=lambda utterance: utterance.id)
