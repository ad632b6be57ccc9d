"""AVEC 2014: two tasks at each visit, and one BDI-II score for both."""

from pathlib import Path

from voxmood.corpora.published import CorpusTree, format_names, parse_number
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.storage.files import read_text

_SPLITS = {"training": "train", "train": "train", "development": "dev", "dev": "dev", "testing": "test", "test": "test"}
_RECORDING_PATTERN = r"(\d+_\d+_(?:freeform|northwind))"  # speaker, visit, task
_MAX_BDI = 63


def read_avec2014(root: Path) -> list[Utterance]:
    """Read each visit as a bag whose parts are the tasks. Label files are optional for test visits."""
    tree = CorpusTree(root, "AVEC 2014")
    videos = tree.find_files(rf"{_RECORDING_PATTERN}_video\.mp4")
    recordings = videos | tree.find_files(rf"{_RECORDING_PATTERN}_audio\.mp4")
    if not recordings:
        raise tree.make_missing_error("recording named like 203_1_Freeform_video.mp4 or 203_1_Freeform_audio.mp4")
    splits: dict[str, str] = {}
    for name, path in recordings.items():
        visit, split = name.rpartition("_")[0], _get_split(path, tree.root)
        if splits.setdefault(visit, split) != split:
            raise UserError(f"{path} is in {split}, but its visit's other task is in {splits[visit]}. Move one.")
    label_files = tree.find_files(r"(\d+_\d+)_depression\.csv")
    if unrated := [visit for visit, split in splits.items() if split != "test" and visit not in label_files]:
        raise tree.make_missing_error(format_names(f"{visit}_Depression.csv" for visit in unrated))
    if unrecorded := label_files.keys() - splits.keys():
        raise tree.make_missing_error(f"recording of the rated visits {format_names(unrecorded)}")

    tasks = sorted({name.rpartition("_")[2].title() for name in recordings})
    utterances = []
    for visit, split in sorted(splits.items()):
        speaker, _, visit_number = visit.partition("_")
        visit_columns = {"split": split, "bag": visit, "visit": visit_number}
        if label_file := label_files.get(visit):
            score = parse_number(read_text(label_file).strip(), f"{label_file}: the score", _MAX_BDI)
            visit_columns["bdi"] = f"{score:g}"
        for task in tasks:
            name = f"{visit}_{task}"
            audio, video = recordings.get(name.lower()), videos.get(name.lower())
            source, origin = AudioSource(str(audio or tree.root / f"{name}_audio.mp4")), str(audio or tree.root)
            columns = visit_columns | {"part": task} | ({"video": str(video)} if video else {})
            problem = "" if audio else f"{name}_audio.mp4 and {name}_video.mp4 are missing"
            utterances.append(Utterance(name, source, speaker, columns=columns, origin=origin, problem=problem))
    return utterances


def _get_split(path: Path, root: Path) -> str:
    for directory in path.relative_to(root.parent).parents:
        if split := _SPLITS.get(directory.name.lower()):
            return split
    raise UserError(f"{path} is in no directory named Training, Development or Testing. Move it into one of them.")
