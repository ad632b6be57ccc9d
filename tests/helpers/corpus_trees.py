"""Small directory trees in the layouts of the published corpora, with synthetic voices and faces.

Speech and faces both depend on the label, so a model can learn it. `scale` multiplies the number of recordings, for
the benchmarks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
import soxr

from helpers.faces import make_talking_face, write_mp4
from voxmood.corpora.synthetic.voice import SAMPLE_RATE, Voice, synthesise_speech
from voxmood.storage.files import write_text

SPLITS = ["train"] * 10 + ["dev"] * 4 + ["test"] * 4
SECONDS = 3
MAX_ATTENUATION_DB = 60  # spectral attenuation at 8 kHz, for severity 1
VIDEO_RATE = 5  # frames per second; low, to keep the tests fast
# The participant's turns in every DAIC interview. The interviewer speaks just before each.
DAIC_TURNS = ((1.0, 2.5), (3.5, 5.0))


@dataclass
class Person:
    split: str
    female: bool
    severity: float
    voice: Voice
    rng: np.random.Generator

    def generate_speech(self, seconds: float = SECONDS) -> np.ndarray:
        """Return speech whose spectral tilt also depends on severity, which ten short recordings suffice to learn."""
        samples = synthesise_speech(self.voice, self.severity, seconds, self.rng)
        frequencies = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
        gain = 10 ** (-MAX_ATTENUATION_DB * self.severity * frequencies / frequencies[-1] / 20)
        return np.fft.irfft(np.fft.rfft(samples) * gain, len(samples)).astype(np.float32)

    def generate_face_frames(self) -> list[np.ndarray]:
        return make_talking_face(self.rng, SECONDS * VIDEO_RATE, self.severity, 1 - self.severity)


def generate_people(scale: int) -> Iterator[Person]:
    """Yield mild, moderate and severe speakers in rotation, so that each split has all three."""
    for index, split in enumerate(sorted(SPLITS * scale, key=SPLITS.index)):
        rng, female = np.random.default_rng(index), index % 2 == 0
        severity = (0.02, 0.3, 0.75)[index % 3] + rng.uniform(0, 0.18)
        yield Person(split, female, severity, Voice.from_rng(rng, female), rng)


def write_wav(path: Path, samples: np.ndarray, rate: int = SAMPLE_RATE) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, soxr.resample(samples, SAMPLE_RATE, rate), rate, "PCM_16")


def make_avec2014(root: Path, scale: int = 1) -> Path:
    """Write 18 visits of two tasks, all rated. Only Freeform has separate audio files."""
    for speaker, person in enumerate(generate_people(scale), 203):
        partition = {"train": "Training", "dev": "Development", "test": "Testing"}[person.split]
        for task in ("Freeform", "Northwind"):
            stem, speech = f"{partition}/{task}/{speaker}_1_{task}", person.generate_speech()
            write_mp4(root / f"{stem}_video.mp4", person.generate_face_frames(), speech, VIDEO_RATE)
            if task == "Freeform":
                write_mp4(root / f"{stem}_audio.mp4", speech=speech)
        labels = f"AVEC2014_DepressionLabels/{partition}_DepressionLabels"
        if person.split == "test":
            labels = "AVEC2014_Labels_Testset/Testing/DepressionLabels"
        write_text(root / labels / f"{speaker}_1_Depression.csv", f"{round(40 * person.severity)}\n")
    return root


def make_avec2018(root: Path, scale: int = 1) -> Path:
    """Write 18 recordings as WAV and MP4. The test recordings are in no list."""
    lines = ["Instance_name, SubjectID, Age, Gender, Total_YMRS, ManiaLevel, Partition"]
    for index, person in enumerate(generate_people(scale)):
        name, speech = f"{person.split}_{index - scale * SPLITS.index(person.split) + 1:03d}", person.generate_speech()
        write_wav(root / f"recordings/recordings_audio/{name}.wav", speech)
        write_mp4(root / f"recordings/recordings_video/{name}.mp4", person.generate_face_frames(), speech, VIDEO_RATE)
        write_text(root / f"VAD_turns/VAD_turns/{name}.csv", f"0.0;{SECONDS}\n")
        if person.split != "test":
            ymrs, age, gender = round(32 * person.severity), person.rng.integers(20, 60), "MF"[person.female]
            level = 1 + (ymrs > 7) + (ymrs > 19)
            lines.append(f"{name}, {index + 1}, {age}, {gender}, {ymrs}, {level}, {person.split}")
    write_text(root / "labels_metadata.csv", "\n".join(lines) + "\n")
    return root


def _write_interviews(root: Path, scale: int) -> Iterator[tuple[int, Person, int]]:
    """Write each interview's audio; yield its number, participant and score."""
    rng = np.random.default_rng(99)
    question = synthesise_speech(Voice.from_rng(rng, female=True), 0, 1, rng)
    for number, person in enumerate(generate_people(scale), 300):
        answers = [person.generate_speech(end - start) for start, end in DAIC_TURNS]
        write_wav(root / f"{number}_P/{number}_AUDIO.wav", np.concatenate([question, answers[0], question, answers[1]]))
        yield number, person, round(24 * person.severity)


def make_daic_woz(root: Path, scale: int = 1) -> Path:
    """Write 18 interviews of two answers each, with both the blind and the full test list."""
    header = "Participant_ID,PHQ8_Binary,PHQ8_Score,Gender,PHQ8_Sleep\n"
    lists = {"train": header, "dev": header, "test": "participant_ID,Gender\n"}
    full_test = "Participant_ID,PHQ_Binary,PHQ_Score,Gender\n"
    transcript = "start_time\tstop_time\tspeaker\tvalue\n" + "".join(
        f"{start - 1}\t{start}\tEllie\thow are you\n{start}\t{end}\tParticipant\ti'm okay\n"
        for start, end in DAIC_TURNS
    )
    for number, person, score in _write_interviews(root, scale):
        write_text(root / f"{number}_P/{number}_TRANSCRIPT.csv", transcript)
        line = f"{number},{int(score >= 10)},{score},{int(not person.female)}"
        if person.split == "test":
            lists["test"] += f"{number},{int(not person.female)}\n"
            full_test += f"{line}\n"
        else:
            lists[person.split] += f"{line},{score // 8}\n"
    for split, text in lists.items():
        write_text(root / f"{split}_split_Depression_AVEC2017.csv", text)
    write_text(root / "full_test_split.csv", full_test)
    return root


def make_edaic(root: Path, scale: int = 1) -> Path:
    """Write 18 interviews of two answers each, all rated."""
    lists = dict.fromkeys(SPLITS, "Participant_ID,Gender,PHQ_Binary,PHQ_Score\n")
    transcript = "Start_Time,End_Time,Text,Confidence\n" + "".join(
        f'{start},{end},"well, okay",0.9\n' for start, end in DAIC_TURNS
    )
    for number, person, score in _write_interviews(root / "data", scale):
        write_text(root / f"data/{number}_P/{number}_Transcript.csv", transcript)
        lists[person.split] += f"{number},{'female' if person.female else 'male'},{int(score >= 10)},{score}\n"
    for split, text in lists.items():
        write_text(root / f"labels/{split}_split.csv", text)
    return root


def make_emodb(root: Path, scale: int = 1) -> Path:
    """Write the ten actors, each angry, neutral and sad."""
    rng = np.random.default_rng(0)
    for actor in (3, 8, 9, 10, 11, 12, 13, 14, 15, 16):
        voice = Voice.from_rng(rng, female=actor in (8, 9, 13, 14, 16))
        for text, (emotion, severity) in product(range(1, scale + 1), (("W", 0.0), ("N", 0.5), ("T", 1.0))):
            speech = synthesise_speech(voice, severity, SECONDS, rng)
            write_wav(root / f"wav/{actor:02d}a{text:02d}{emotion}a.wav", speech)
    return root


def make_ravdess(root: Path, scale: int = 1) -> Path:
    """Write ten actors, each angry, neutral and sad, at 48 kHz. Each recording is also a video with sound."""
    rng = np.random.default_rng(0)
    for actor in range(1, 11):
        voice = Voice.from_rng(rng, female=actor % 2 == 0)
        for repetition, (emotion, severity) in product(range(1, scale + 1), (("05", 0.0), ("01", 0.5), ("04", 1.0))):
            stem = f"01-{emotion}-01-01-{repetition:02d}-{actor:02d}"
            speech = synthesise_speech(voice, severity, SECONDS, rng)
            write_wav(root / f"Actor_{actor:02d}/03-{stem}.wav", speech, 48000)
            face = make_talking_face(rng, SECONDS * VIDEO_RATE, severity)
            write_mp4(root / f"Video_Speech_Actor_{actor:02d}/01-{stem}.mp4", face, speech, VIDEO_RATE)
    return root
