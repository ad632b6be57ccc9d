import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr

from helpers import audio
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import read_metric, read_rows, read_tsv, run_script, write_rows


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    """A copy of the trained model outside its experiment directory."""
    return shutil.copytree(trained / "model", tmp_path_factory.mktemp("moved") / "model")


def run_score(model, source, directory, *arguments, status=0, runner=run_in_process):
    """Return the rows of scores.tsv by id, and the script's output."""
    output = runner("steps/score.sh", *arguments, model, source, "out", cwd=directory, status=status)
    return {row["id"]: row for row in read_tsv(directory / "out/scores.tsv")}, output


@pytest.mark.parametrize("system", ["final", "gated"])
def test_score_reproduces_test_predictions_with_moved_model(model, trained, sheet, tmp_path, system):
    rows, _ = run_score(model, sheet, tmp_path, "--system", system)
    assert list(rows["s001.wav"])[:5] == ["id", "path", "speaker", "status", "prediction"]
    for expected in read_tsv(trained / ("predictions.tsv" if system == "final" else "predictions/gated.tsv")):
        for column in {"prediction", "interval_low", "interval_high"} & expected.keys():
            assert float(rows[expected["id"]][column]) == pytest.approx(float(expected[column]), abs=1e-3)
            assert 0 <= float(expected[column]) <= 24
    assert read_metric(tmp_path / "out", system, "rmse") == pytest.approx(
        read_metric(trained, system, "rmse"), abs=1e-3
    )
    assert len(read_tsv(tmp_path / "out/speakers.tsv")) == 30


def test_score_gives_prediction_or_failure_reason_for_each_file(model, sheet, tmp_path):
    corpus, original = tmp_path / "corpus", sheet.parent / "s025.wav"
    (corpus / "same").mkdir(parents=True)
    samples, rate = soundfile.read(original, dtype="float32")
    shutil.copy(original, corpus / "same/plain.wav")
    soundfile.write(corpus / "same/flac.flac", samples, rate)
    soundfile.write(corpus / "same/sphere.WAV", samples, rate, format="NIST")
    soundfile.write(corpus / "same/quiet.wav", samples / 100, rate, "FLOAT")
    soundfile.write(corpus / "same/inverted.wav", np.column_stack([samples, -samples]), rate, "FLOAT")
    soundfile.write(corpus / "same/one side.wav", np.column_stack([0 * samples, samples]), rate)
    (corpus / "same/unfinished.wav").write_bytes(original.read_bytes()[:40] + bytes(4) + original.read_bytes()[44:])
    audio.write_encoded(corpus / "lossy.m4a", samples, "aac")
    soundfile.write(corpus / "telephone.wav", soxr.resample(samples, rate, 8000), 8000, "ULAW")
    soundfile.write(corpus / "clipped.wav", np.clip(30 * samples / abs(samples).max(), -1, 1), rate)
    soundfile.write(corpus / "short.wav", audio.make_speech(1.0), rate)
    unusable = {
        "silence": 0 * samples,
        "noise": audio.make_noise(3),
        "tone": audio.make_tone(3, 440),
        "too_short": samples[8000:9000],
    }
    for name, values in unusable.items():
        soundfile.write(corpus / f"{name}.wav", values, rate)
    soundfile.write(corpus / "nan.wav", samples * np.nan, rate, "FLOAT")
    (corpus / "empty.wav").touch()
    (corpus / "text.mp3").write_text("not audio")
    (corpus / "cut.wav").write_bytes(original.read_bytes()[:50_000])
    (corpus / "dangling.wav").symlink_to("missing")

    rows, output = run_score(model, corpus, tmp_path, status=3)
    assert "Scored 11 of 20 inputs" in output
    equivalent_scores = [float(row["prediction"]) for name, row in rows.items() if name.startswith("same/")]
    assert len(equivalent_scores) == 7
    assert np.ptp(equivalent_scores) < 0.02
    reasons = {
        "silence": "silence",
        "noise": "noise",
        "tone": "tone",
        "nan": "NaN",
        "empty": "empty",
        "cut": "truncated",
    }
    for name, fragment in (reasons | {"dangling": "missing", "too_short": "speech"}).items():
        assert fragment in rows[f"{name}.wav"]["status"]
        assert not rows[f"{name}.wav"]["prediction"]
    assert "narrow_band,ubm_fit" in rows["telephone.wav"]["flags"]
    assert "clipped" in rows["clipped.wav"]["flags"]
    assert "little_speech" in rows["short.wav"]["flags"]
    assert not rows["same/plain.wav"]["flags"]
    assert len(run_score(model, corpus / "empty.wav", tmp_path, status=4)[0]) == 1


def test_score_rerun_computes_only_changed_files_and_is_batch_invariant(model, sheet, tmp_path):
    (tmp_path / "corpus").mkdir()
    for index in (1, 2, 3):
        shutil.copy(sheet.parent / f"s00{index}.wav", tmp_path / f"corpus/{index}.wav")
    first, _ = run_score(model, "corpus", tmp_path, "--nj", 1)
    index_path = min((tmp_path / "out").rglob("*.index"))
    index_path.with_stem("killed").write_bytes(index_path.read_bytes()[:60])  # the truncated line of a killed job
    assert "Scoring 0 of 3" in run_score(model, "corpus", tmp_path)[1]
    shutil.copy(sheet.parent / "s004.wav", tmp_path / "corpus/1.wav")
    shutil.copy(sheet.parent / "s005.wav", tmp_path / "corpus/0.wav")
    (tmp_path / "corpus/3.wav").unlink()
    second, output = run_score(model, "corpus", tmp_path)
    assert "Scoring 2 of 3" in output
    assert list(second) == ["0.wav", "1.wav", "2.wav"]
    assert second["1.wav"]["prediction"] != first["1.wav"]["prediction"]
    assert run_score(model, "corpus", tmp_path, "--nj", 3, "--force", "true", runner=run_script)[0] == second
    assert second["2.wav"] == first["2.wav"]


def test_score_pools_segments_into_bag_and_keeps_recording_times(model, sheet, tmp_path):
    path = read_rows(sheet)[0]["path"]
    spans = {"late": (2.5, -1), "early": (0.5, 2.0), "beyond": (30, 31)}
    turns = [
        {"id": name, "path": path, "start": start, "end": end, "bag": "visit", "score": "x"}
        for name, (start, end) in spans.items()
    ]
    rows, output = run_score(model, write_rows(tmp_path / "s.csv", turns), tmp_path, "--timeline", status=3)
    assert "No metrics" in output
    assert "past the recording's end" in rows["beyond"]["status"]
    (bag,) = read_tsv(tmp_path / "out/bags.tsv")
    assert (bag["prediction"], bag["rows_used"], bag["rows"]) == (rows["late"]["prediction"], "2", "3")
    timeline = read_tsv(tmp_path / "out/timeline.tsv")
    assert {row["system"] for row in timeline} == {"ridge", "windows", "net"}
    for name, (low, high) in {"early": (0.5, 2.0), "late": (2.5, soundfile.info(path).duration)}.items():
        times = [float(row[column]) for row in timeline if row["id"] == name for column in ("start", "end")]
        assert (min(times), max(times)) == pytest.approx((low, high), abs=0.03)
    for tier in (tmp_path / "out/textgrids/s001.TextGrid").read_text().split("IntervalTier")[1:]:
        starts, ends = (list(map(float, re.findall(rf"{field} = (\S+)", tier)))[1:] for field in ("xmin", "xmax"))
        assert starts == [0, *ends[:-1]]
        assert f"size = {len(starts)} \n" in tier


def test_score_rejects_invalid_arguments_before_writing(model, trained, sheet, tmp_path):
    def get_error(*arguments):
        return get_error_in_process("steps/score.sh", *arguments, cwd=tmp_path)

    assert "Give another OUT" in get_error(model, sheet, trained)
    assert "Did you mean" in get_error(trained, sheet, "out")
    assert "Did you mean 'ridge'" in get_error("--system", "rigde", model, sheet, "out")
    assert not (tmp_path / "out").exists()
