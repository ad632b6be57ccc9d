import re

import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call

import voxmood
from helpers.audio import make_speech, make_vowel, write_audio
from helpers.recipe import read_tsv, run_script
from voxmood.vectors.named_measures import RowMeasures, read_measure_dictionary


def test_read_measure_dictionary_gives_every_measure_a_name_unit_and_definition():
    assert list(read_measure_dictionary()) == RowMeasures(with_praat=True).titles
    names = [entry["name"] for entry in read_measure_dictionary().values() if entry["unit"] and entry["definition"]]
    assert len(set(names)) == len(read_measure_dictionary())
    assert all(re.fullmatch("[a-z][a-z0-9_]*", name) for name in names)


def test_extract_features_matches_praat_voice_report_at_native_rate(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.pad(make_vowel(1.5, rate=44100), 22050), 44100)
    measures, sound = voxmood.extract_features(path, praat=True), parselmouth.Sound(str(path))
    pulses = call(sound, "To PointProcess (periodic, cc)", 75, 600)
    report = call([sound, sound.to_pitch(), pulses], "Voice report", 0, 0, 75, 600, 1.3, 1.6, 0.03, 0.45)
    for name in ("Jitter (local)", "Jitter (rap)", "Shimmer (local)", "Shimmer (apq11)"):
        percent = float(re.search(re.escape(name) + r": ([\d.]+)%", report)[1])
        assert 100 * measures[re.sub(r"\W+", "_", name.lower()).strip("_")] == pytest.approx(percent, abs=1e-3)
    assert measures["hnr_db"] == pytest.approx(call(sound.to_harmonicity_cc(), "Get mean", 0, 0), rel=1e-5)
    assert measures["f1_median_hz"] == pytest.approx(
        call(sound.to_formant_burg(), "Get quantile", 1, 0.55, 1.95, "hertz", 0.5), rel=0.01
    )


def test_export_features_writes_every_row_and_matches_api_and_scoring(trained, tmp_path):
    path = write_audio(tmp_path / "in/a.wav", make_speech(3))
    (tmp_path / "in/b.wav").touch()
    run_script("steps/export_features.sh", "in", "out", cwd=tmp_path, status=3)
    usable, failed = read_tsv(tmp_path / "out/features.tsv")
    assert ("empty" in failed["status"], failed["pitch_median_st"]) == (True, "")
    measures = {row["name"]: float(usable[row["name"]] or "nan") for row in read_tsv(tmp_path / "out/dictionary.tsv")}
    assert measures == pytest.approx(voxmood.extract_features(path), rel=1e-4, nan_ok=True)
    run_script(
        "steps/score.sh", "--features", "--system", "summary", trained / "model", "in", "scored", cwd=tmp_path, status=3
    )
    assert read_tsv(tmp_path / "scored/features.tsv") == [usable, failed]
