"""Generate the demo corpus and the tutorial's trial: seeded synthetic voices with a known severity."""

from pathlib import Path

import numpy as np
import soundfile

from voxmood.corpora.synthetic.voice import SAMPLE_RATE, Voice, synthesise_speech
from voxmood.errors import UserError
from voxmood.storage.files import write_atomically, write_text

MAX_SCORE = 24
LEVELS = {"mild": range(8), "moderate": range(8, 16), "severe": range(16, MAX_SCORE + 1)}
_RATER_NOISE = 1.5  # standard deviation, in points, of the synthesised severity around the score
_TRIAL_MIN_DRUG_RECOVERY = 0.45  # the fraction of the score that is lost; the middle of its range
_TRIAL_VISITS = ("baseline", "week_2", "week_6")
_TRIAL_PATIENTS, _TRIAL_SECONDS = 14, 8.0


def write_demo(directory: Path, seed: int = 0, speakers: int = 60, seconds: float = 12.0) -> Path:
    """Write one recording of about `seconds` for each speaker, then their sheet, and return the sheet's path."""
    if not 3 * len(LEVELS) <= speakers <= 100_000:
        raise UserError(f"the demo needs 9 to 100,000 speakers, to have each level in each split, not {speakers}.")
    if not 1 <= seconds <= 600:
        raise UserError(f"the demo's recordings last 1 to 600 seconds, not {seconds:g}.")
    if seed < 0:
        raise UserError(f"the demo's seed must be 0 or more, not {seed}.")
    sheet = directory / "recordings.csv"
    sheet.unlink(missing_ok=True)  # a stale sheet must not describe a partly overwritten corpus

    held_out_count = max(len(LEVELS), round(speakers / 5))
    splits = ["train"] * (speakers - 2 * held_out_count) + ["dev"] * held_out_count + ["test"] * held_out_count
    rows = ["path,speaker,split,age,gender,score,level"]
    for index, split in enumerate(splits):
        rng = np.random.default_rng([seed, index])
        # Cycling through three levels and two genders balances them against each other and across splits.
        level, gender = list(LEVELS)[index % len(LEVELS)], "fm"[index % 2]
        score, age = rng.choice(LEVELS[level]), rng.integers(20, 71)
        severity = float(np.clip(rng.normal(score, _RATER_NOISE) / MAX_SCORE, 0, 1))
        samples = synthesise_speech(Voice.from_rng(rng, gender == "f"), severity, seconds * rng.uniform(0.9, 1.1), rng)
        speaker = f"s{index + 1:03d}"
        with write_atomically(directory / f"{speaker}.wav") as temporary_path, temporary_path.open("wb") as handle:
            soundfile.write(handle, samples, SAMPLE_RATE, "PCM_16", format="WAV")
        rows.append(f"{speaker}.wav,{speaker},{split},{age},{gender},{score},{level}")
    write_text(sheet, "\n".join(rows) + "\n")
    return sheet


def write_trial(directory: Path) -> None:
    """Write a trial (export.csv, audio/) and one further patient, rated only at baseline (new.csv, new/)."""
    export_rows, new_rows = (
        ["record_id,redcap_event_name,age,gender,group,phq8"],
        ["path,speaker,visit,age,gender,phq8"],
    )
    for number in range(1, _TRIAL_PATIENTS + 2):
        rng, is_new = np.random.default_rng([1, number]), number > _TRIAL_PATIENTS
        gender, age, baseline_score = "fm"[number % 2], rng.integers(20, 71), rng.uniform(10, MAX_SCORE)
        voice, recovery = Voice.from_rng(rng, gender == "f"), 0.9 if is_new else rng.uniform(-0.1, 1)
        for index, visit in enumerate(_TRIAL_VISITS):
            score = float(np.clip(baseline_score * (1 - recovery * index / 2) + rng.normal(0, 2), 0, MAX_SCORE))
            path = Path("new" if is_new else "audio", f"{number:03}", visit, "speech.wav")
            (directory / path).parent.mkdir(parents=True)
            samples = synthesise_speech(voice, score / MAX_SCORE, _TRIAL_SECONDS * rng.uniform(0.9, 1.1), rng)
            soundfile.write(directory / path, samples, SAMPLE_RATE)
            demographics = "," if index else f"{age},{gender}"
            if is_new:
                new_rows.append(f"{path},{number:03},{visit},{demographics},{'' if index else round(score)}")
            else:
                arm = "" if index else "drug" if recovery > _TRIAL_MIN_DRUG_RECOVERY else "placebo"
                export_rows.append(f"{number},{visit}_arm_1,{demographics},{arm},{round(score)}")
    write_text(directory / "export.csv", "\n".join(export_rows) + "\n")
    write_text(directory / "new.csv", "\n".join(new_rows) + "\n")
