"""Berlin EmoDB: acted emotions, labelled in the file names."""

from pathlib import Path

from voxmood.corpora.published import CorpusTree
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError

_EMOTION_NAMES = ("anger", "boredom", "disgust", "fear", "happiness", "sadness", "neutral")
_EMOTIONS = dict(zip("wleaftn", _EMOTION_NAMES, strict=True))  # by the initial of the German word
_GENDERS = dict.fromkeys(("03", "10", "11", "12", "15"), "m") | dict.fromkeys(("08", "09", "13", "14", "16"), "f")


def read_emodb(root: Path) -> list[Utterance]:
    """Read files like `03a01Fa.wav`: speaker 03, text a01, emotion F, take a. There is no official split."""
    tree = CorpusTree(root, "EmoDB")
    if not (recordings := tree.find_files(r"(\d\d[ab]\d\d[a-z][a-z])\.wav")):
        raise tree.make_missing_error("recording named like 03a01Fa.wav")
    utterances = []
    for name, path in recordings.items():
        speaker, code = name[:2], name[5]
        if speaker not in _GENDERS or code not in _EMOTIONS:
            raise UserError(f"{path}: EmoDB has no speaker {speaker} with emotion {code.upper()}. Rename or remove it.")
        columns = {"emotion": _EMOTIONS[code], "gender": _GENDERS[speaker]}
        utterances.append(Utterance(path.stem, AudioSource(str(path)), speaker, columns=columns, origin=str(path)))
    return utterances
