"""Interviews through the commands: training, scoring and diarisation."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import voxmood
from helpers.audio import write_audio
from helpers.in_process import run_in_process
from helpers.interviews import compute_role_accuracy, format_rttm, make_interview, make_voice
from helpers.recipe import prepare_options, read_metric, read_tsv, write_rows
from voxmood.data.turns import Turn

CONF = """\
inner_folds: 2
degraded_copies: 1
front_ends: {mfcc: {cut_silence: true}}
vectors: {prosody: {kind: prosody}}
systems: {ridge: {input: prosody, alpha: 0.1, steadiness: 0.1}}
"""
SCORED_IDS = ["12.wav", "13.wav", "14.wav", "15.wav"]


class Study(NamedTuple):
    directory: Path
    output: str  # of run.sh, on one line
    reference_turns: dict[str, list[Turn]]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """An experiment in which the rating depends only on which of two interviewers spoke."""
    directory, rows, turns = tmp_path_factory.mktemp("interviews"), [], {}
    for index in range(30):
        name, split, score = f"{index}.wav", "train" if index < 12 else "test", 10 * (index % 2) + index % 3
        patient, interviewer = make_voice(index, False), make_voice(100 + index % 2, True)
        channels, turns[name] = make_interview(patient, interviewer, index, (2, 4), (1.8, 2), count=4)
        write_audio(directory / name, channels.sum(axis=1))
        rows.append({"path": name, "speaker": index, "split": split, "score": score})
    scored_rows = [row for row in rows if row["path"] in SCORED_IDS]
    (directory / "all.rttm").write_text("".join(format_rttm(turns[name], name) for name in turns))
    write_rows(directory / "turns.csv", [row | {"turns": "all.rttm"} for row in scored_rows])
    write_rows(directory / "scored.csv", scored_rows)
    arguments = prepare_options(directory, write_rows(directory / "s.csv", rows), CONF)
    output = run_in_process("run.sh", *arguments, "--interview", cwd=directory, draw_figures=True)
    return Study(directory, " ".join(output.split()), turns)


def test_interviewer_confound_prevents_a_positive_verdict_and_is_audited(study):
    exp = study.directory / "exp"
    assert read_metric(exp, "baseline-interviewer", "rmse") < 0.7 * read_metric(exp, "final", "rmse")
    assert "Verdict: final is " in study.output
    assert "Verdict: final is better" not in study.output
    assert "Audit: the interviewer's voice alone predicts score" in study.output
    assert 'alt="Who spoke when' in (exp / "report.html").read_text()


def test_conversation_measures_match_the_reference_turns(study):
    errors = []
    for row in read_tsv(study.directory / "exp/prosody.tsv"):
        turns = study.reference_turns[row["id"]]
        patient_seconds = sum(end - start for start, end, role in turns if role == "patient")
        total_seconds = sum(end - start for start, end, _ in turns)
        errors.append(float(row["conversation: share of the talk"]) - patient_seconds / total_seconds)
    assert len(errors) == 30
    assert np.abs(errors).mean() < 0.04


def test_scoring_reproduces_held_out_predictions_with_automatic_and_supplied_turns(study):
    directory = study.directory
    run_in_process("steps/diarize.sh", "--nj", 1, "scored.csv", "diarized", cwd=directory)
    records = [line.split() for line in (directory / "diarized/rttm").read_text().splitlines()]
    turns = [
        Turn(float(start), float(start) + float(duration), role)
        for _, recording, _, start, duration, _, _, role, *_ in records
        if recording == "12.wav"
    ]
    assert compute_role_accuracy(turns, study.reference_turns["12.wav"]) > 0.98

    held_out = read_tsv(directory / "exp/predictions.tsv")
    expected = {row["id"]: float(row["prediction"]) for row in held_out if row["id"] in SCORED_IDS}
    assert all("two_voices" in row["flags"] for row in held_out)
    for arguments, is_flagged in (
        (["--interview", "exp/model", "scored.csv"], True),
        (["exp/model", "diarized/recordings.tsv"], False),
    ):
        run_in_process("steps/score.sh", "--nj", 1, *arguments, "out", cwd=directory)
        scores = read_tsv(directory / "out/scores.tsv")
        assert {row["id"]: float(row["prediction"]) for row in scores} == pytest.approx(expected, abs=1e-4)
        assert ["two_voices" in row["flags"] for row in scores] == [is_flagged] * len(SCORED_IDS)


def test_score_excludes_the_interviewer_unless_interview_is_false(study):
    model, path = voxmood.load_model(study.directory / "exp/model", "ridge"), study.directory / "13.wav"
    automatic, enabled, disabled = (model.score(path, interview=interview) for interview in (None, True, False))
    assert automatic == enabled
    assert "two_voices" in automatic.flags
    assert "two_voices" not in disabled.flags
    assert not np.isclose(disabled.prediction, automatic.prediction)


def test_score_lists_the_speakers_of_the_turns_for_an_unknown_patient(study):
    arguments = ["--nj", 1, "--patient", "Ann", "exp/model", "turns.csv", "named"]
    run_in_process("steps/score.sh", *arguments, cwd=study.directory, status=4)
    assert "no speaker 'Ann', only interviewer, patient" in read_tsv(study.directory / "named/scores.tsv")[0]["status"]
