"""The record that every corpus reader returns: a row of a sheet, or an utterance of a data directory."""

from dataclasses import dataclass, field

from voxmood.data.turns import DiarizationMode, Turn


@dataclass(frozen=True)
class AudioSource:
    """An absolute path or, only when the user wrote a pipe in wav.scp, a shell command without its `|`."""

    location: str
    is_pipe: bool = False


@dataclass(frozen=True)
class Utterance:
    id: str  # the user's identifier, unique in its corpus
    source: AudioSource | None  # None only in a data directory that has features and no wav.scp
    speaker: str = ""  # the user's identifier; empty if unknown
    start: float = 0.0  # seconds
    end: float | None = None  # None is the end of the recording
    channel: int | None = None  # zero-based; None searches every channel for speech
    # Every other non-empty cell by its normalised column name: split (train, dev or test), bag, part,
    # video and turns (absolute paths), labels and metadata. Numbers are written with a decimal point.
    columns: dict[str, str] = field(default_factory=dict)
    origin: str = ""  # for messages: "ratings.csv, line 12"
    problem: str = ""  # why the row is unusable, if the corpus reader can already tell
    # voxmood sets the remaining fields; they never come from a user's table.
    degradation: str = ""  # the name of the simulated recording condition to apply
    turns: tuple[Turn, ...] = ()  # if there are any, only the patient's turns are analysed
    diarize: DiarizationMode = "never"
    enrollment_paths: tuple[str, ...] = ()  # recordings of the interviewers' voices

    @property
    def path(self) -> str | None:
        """The source as written in tables: a path, or a command followed by `|`."""
        return self.source.location + " |" * self.source.is_pipe if self.source else None
