"""DAIC-WOZ and E-DAIC: interviews with a PHQ-8 score. Each is one utterance, with `turns` from its transcript."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from voxmood.corpora.interviews import TURNS_COLUMN, format_turns
from voxmood.corpora.published import CorpusTree, Record, format_names, read_records
from voxmood.data.turns import INTERVIEWER, NOISE, PATIENT, Turn, find_exclusive_spans
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError

_GENDERS = {"0": "f", "1": "m", "female": "f", "male": "m"}
_SCORE_COLUMNS = ("PHQ8_Score", "PHQ_Score")
_MAX_PHQ8 = 24
_INTERRUPTIONS = {"373": [(395.0, 428.0)], "444": [(286.0, 387.0)]}  # seconds in which a third person is in the room
_AUDIO_LAGS = {"318": 34.32, "321": 3.84, "341": 6.19, "362": 16.86}  # seconds behind the DAIC-WOZ transcript
# Marks the audio-video synchronisation signal, and names that were erased from the recording.
_NON_SPEECH_PATTERN = re.compile(r"[<\[]\s*sync\w*\s*[>\]]|scrubbed_entry", re.IGNORECASE)

type _SplitLists = dict[str, list[str]]  # by split: the possible file names of its list, in order of preference


def read_daic_woz(root: Path) -> list[Utterance]:
    split_lists = {split: [f"{split}_split_Depression_AVEC2017.csv"] for split in ("train", "dev", "test")}
    split_lists["test"].insert(0, "full_test_split.csv")  # the same interviews, with their scores
    return list(_read_interviews(CorpusTree(root, "DAIC-WOZ"), split_lists, "TRANSCRIPT.csv", read_daic_woz_turns))


def read_edaic(root: Path) -> list[Utterance]:
    split_lists = {split: [f"{split}_split.csv"] for split in ("train", "dev", "test")}
    return list(_read_interviews(CorpusTree(root, "E-DAIC"), split_lists, "Transcript.csv", read_edaic_turns))


def _read_interviews(
    tree: CorpusTree, split_lists: _SplitLists, transcript_suffix: str, read_turns: Callable[[str, Path], list[Turn]]
) -> Iterator[Utterance]:
    recordings, transcripts = tree.find_files(r"(\d+)_audio\.wav"), tree.find_files(r"(\d+)_transcript\.csv")
    if not recordings:
        raise tree.make_missing_error("recording named like 303_AUDIO.wav")
    if not transcripts:
        raise tree.make_missing_error(f"transcript named like 303_{transcript_suffix}")
    participants = _read_participants(tree, split_lists)
    if unlisted := format_names(recordings.keys() - participants.keys()):
        test_lists = " or ".join(split_lists["test"])
        raise tree.make_missing_error(f"split list, such as {test_lists}, that names the interviews {unlisted}")

    for participant, (split, record) in sorted(participants.items()):
        audio, transcript = recordings.get(participant), transcripts.get(participant)
        columns, problem = _parse_columns(record, split), ""
        if audio is None:
            problem = f"{participant}_AUDIO.wav is missing"
        elif transcript is None:
            problem = f"{participant}_{transcript_suffix} is missing"
        elif find_exclusive_spans(turns := read_turns(participant, transcript), PATIENT):
            columns[TURNS_COLUMN] = format_turns(turns)
        else:
            problem = f"{transcript.name} has no turn of the participant"
        source = AudioSource(str(audio or tree.root / f"{participant}_AUDIO.wav"))
        yield Utterance(participant, source, participant, columns=columns, origin=record.origin, problem=problem)


def _read_participants(tree: CorpusTree, split_lists: _SplitLists) -> dict[str, tuple[str, Record]]:
    """Return each participant's split and record, from the first existing list of each split."""
    tables = tree.find_files(r"(.*split.*\.csv)")
    participants: dict[str, tuple[str, Record]] = {}
    for split, names in split_lists.items():
        paths = [tables[name.lower()] for name in names if name.lower() in tables]
        if not paths and split != "test":
            raise tree.make_missing_error(names[0])
        for record in read_records(paths[0]) if paths else ():
            participant = f"{record.get_number('Participant_ID'):g}"
            if (first := participants.setdefault(participant, (split, record))[1]) is not record:
                raise UserError(f"{record.origin}: {participant} is also in {first.origin}. Remove one line.")
    return participants


def _parse_columns(record: Record, split: str) -> dict[str, str]:
    """Return the split, gender and score. The released binary label is ignored: it is wrong for participant 409."""
    columns = {"split": split}
    if gender := record.cells.get("gender", "").lower():
        columns["gender"] = _GENDERS.get(gender, gender)
    if split != "test" or any(record.cells.get(name.lower()) for name in _SCORE_COLUMNS):
        columns["phq8"] = f"{record.get_number(*_SCORE_COLUMNS, maximum=_MAX_PHQ8):g}"
    return columns


def read_daic_woz_turns(participant: str, transcript: Path) -> list[Turn]:
    """Read the turns in `transcript`, correcting the known audio lag and interruptions of `participant`."""
    lag = _AUDIO_LAGS.get(participant, 0.0)
    spans: dict[str, list[tuple[float, float]]] = {PATIENT: [], INTERVIEWER: [], NOISE: []}
    for record in read_records(transcript, "\t"):
        span = record.get_number("start_time") + lag, record.get_number("stop_time") + lag
        speaker = record.get_text("speaker")
        if not (role := {"ellie": INTERVIEWER, "participant": PATIENT}.get(speaker.lower())):
            raise UserError(f"{record.origin}: speaker is '{speaker}', not Ellie or Participant. Correct it.")
        spans[NOISE if _NON_SPEECH_PATTERN.search(record.get_text("value")) else role].append(span)
    if spans[INTERVIEWER]:  # three transcripts have no interviewer turns
        spans[NOISE].append((0.0, min(spans[INTERVIEWER])[0]))  # speech before the interview starts
    spans[NOISE] += _INTERRUPTIONS.get(participant, [])
    return [Turn(start, end, role) for role in spans for start, end in spans[role] if start < end]


def read_edaic_turns(participant: str, transcript: Path) -> list[Turn]:
    """Read the ASR segments in `transcript` as patient turns. They name no speaker, so some may be the interviewer."""
    spans = {(record.get_number("Start_Time"), record.get_number("End_Time")) for record in read_records(transcript)}
    ordered = sorted((span for span in spans if span[0] < span[1]), key=lambda span: (span[0], -span[1]))
    # A segment that encloses the next has a wrong timestamp, and would include the questions between answers.
    valid = [span for span, next_span in itertools.pairwise(ordered) if span[1] < next_span[1]] + ordered[-1:]
    interruptions = [Turn(*span, NOISE) for span in _INTERRUPTIONS.get(participant, [])]
    return [Turn(*span, PATIENT) for span in valid] + interruptions
