"""RAVDESS: acted emotions, as audio and video, labelled in the file names."""

from pathlib import Path

from voxmood.corpora.published import CorpusTree
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError

_EMOTION_NAMES = ("neutral", "calm", "happy", "sad", "angry", "fearful", "disgust", "surprised")
_EMOTIONS = {f"{code:02d}": name for code, name in enumerate(_EMOTION_NAMES, 1)}
_TAKE_PATTERN = r"((?:\d\d-){5}\d\d)"  # vocal channel, emotion, intensity, statement, repetition, actor


def read_ravdess(root: Path) -> list[Utterance]:
    """Read one utterance per take, from up to three files: 01 (audio-visual), 02 (silent video) and 03 (audio)."""
    tree = CorpusTree(root, "RAVDESS")
    audio_visual = tree.find_files(rf"01-{_TAKE_PATTERN}\.mp4")
    videos = tree.find_files(rf"02-{_TAKE_PATTERN}\.mp4") | audio_visual
    if not (recordings := audio_visual | tree.find_files(rf"03-{_TAKE_PATTERN}\.wav")):
        raise tree.make_missing_error("recording named like 03-01-06-01-02-01-12.wav or 01-01-06-01-02-01-12.mp4")
    utterances = []
    for take, path in sorted((videos | recordings).items()):
        channel, emotion, *_, actor = take.split("-")
        if emotion not in _EMOTIONS:
            raise UserError(f"{path}: RAVDESS has emotions 01 to 08, not {emotion}. Rename or remove it.")
        gender, style = "m" if int(actor) % 2 else "f", "song" if channel == "02" else "speech"
        columns = {"emotion": _EMOTIONS[emotion], "gender": gender, "style": style}
        if take in videos:
            columns["video"] = str(videos[take])
        source = AudioSource(str(path))
        problem = "" if take in recordings else f"silent video, and 03-{take}.wav is missing"
        utterances.append(Utterance(take, source, actor, columns=columns, origin=str(path), problem=problem))
    return utterances
