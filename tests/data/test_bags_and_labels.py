import numpy as np
import pytest
import soundfile
import soxr

from helpers.audio import RATE, write_encoded
from helpers.interviews import make_utterance, make_voice
from voxmood.analysis.landmarks import compute_landmarks, find_matching_rows
from voxmood.analysis.mfcc import compute_mfcc
from voxmood.analysis.options import MfccOptions
from voxmood.audio.recording import load_recording
from voxmood.clinical.screening import find_condition, fit_screening
from voxmood.data.bags import find_overlapping_rows, group_bags, link_bags
from voxmood.data.labels import Condition, Scale, fill_missing_by_speaker, fit_rating, infer_task, read_labels
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UserError
from voxmood.experiment.conf_files import read_scale
from voxmood.training.training_set import TrainingSet


def make_rows(*ratings):
    return {
        f"{index:03}": Utterance(str(index), None, str(index), columns={"y": str(y)}, origin=f"s.csv, line {index + 2}")
        for index, y in enumerate(ratings)
    }


def read_label_values(rows, task="regress", scale=None):
    return list(read_labels(rows, group_bags(rows), "y", task, scale).values())


def test_link_bags_links_overlaps_and_equivalent_names_but_not_adjacent_segments_or_channels():
    spans = {"a": (0, 6), "b": (5, 9), "c": (9, 12, 0), "d": (9, 12, 1), "008": (20, 21, 0), "8.0": (22, 23, 0)}
    rows = {name: Utterance(name, AudioSource("x"), name, *span) for name, span in spans.items()}
    bags = link_bags(group_bags(rows), find_overlapping_rows(rows, str))
    expected = {"a": "a", "b": "a", "c": "c", "d": "d", "008": "008", "8.0": "008"}
    assert {bag.speaker: bag.group for bag in bags} == expected


def test_landmarks_match_duplicates_after_trimming_encoding_and_resampling(tmp_path):
    speech = {
        name: make_utterance(make_voice(0, False), 12, seed) for seed, name in enumerate(["a", "b", "c", "same voice"])
    }
    soundfile.write(tmp_path / "8k.wav", soxr.resample(speech["c"], RATE, 22050), 22050)
    paths = {"b again": write_encoded(tmp_path / "b.mp3", speech["b"], "mp3"), "c again": tmp_path / "8k.wav"}
    speech |= {name: load_recording(AudioSource(str(path)), RATE).samples for name, path in paths.items()}
    speech["a again"] = 0.3 * speech["a"][3 * RATE + 77 : 11 * RATE]
    options = MfccOptions(frame_shift=15, num_mel_bins=20, num_ceps=20, dither=0)
    fingerprints = {
        name: compute_landmarks(compute_mfcc(samples, options), options) for name, samples in speech.items()
    }
    assert find_matching_rows(fingerprints) == [(name, f"{name} again") for name in "abc"]


@pytest.mark.parametrize("code", [999, -99, 99, -9])
@pytest.mark.parametrize("scale", [None, "bdi2"])
def test_read_labels_rejects_missing_value_codes_with_line_numbers(code, scale):
    with pytest.raises(UserError, match=rf"s.csv, line 3, line 5: y is {code}, which looks like a code"):
        read_label_values(make_rows(3, code, 40, code, 12), scale=scale and read_scale(scale, None))


def test_read_labels_accepts_missing_value_codes_within_the_rating_range():
    assert 99 in read_label_values(make_rows(3, 99, 80))
    assert -9 in read_label_values(make_rows(-7.5, -9, 4, 0))
    assert 99 in read_label_values(make_rows(3, 99, 4), scale=Scale(0, 100, ("a", "b"), (50,), 50))


def test_read_labels_merges_unicode_normalisation_forms():
    assert set(read_label_values(make_rows("d\u00e9pression", "de\u0301pression"), "classify")) == {"d\u00e9pression"}


def test_infer_task_treats_only_0_and_1_as_classes():
    assert [infer_task(make_rows(*values), "y") for values in ((0, 1, 1.0), (0, 1, 2))] == ["classify", "regress"]


def test_fill_missing_by_speaker_uses_the_first_value():
    cells = [("a", "40"), ("a", "NA"), ("a", "41"), ("b", "")]
    rows = {n: Utterance("", None, speaker, columns={"age": age}) for n, (speaker, age) in enumerate(cells)}
    assert [row.columns["age"] for row in fill_missing_by_speaker(rows, ["age"]).values()] == ["40", "40", "41", ""]


@pytest.mark.parametrize(
    ("name", "high", "cutoff"),
    [("MADRS", 60, 7), ("HAM-D 17", 52, 8), ("phq-9", 27, 10), ("gad7", 21, 10), ("qids", 27, 6)],
)
def test_read_scale_returns_the_published_range_and_cutoff(name, high, cutoff):
    scale = read_scale(name, None)
    assert (scale.high, find_condition("", [1.0], scale)) == (high, Condition(cutoff))


def test_read_scale_lists_the_known_scales_for_an_unknown_name():
    with pytest.raises(UserError, match=r"The scales are bdi2, gad7, .* under `scales:`"):
        read_scale("hads", None)


@pytest.mark.parametrize(
    "classes", ["control als als", "0 1 1", "Healthy zzz zzz", "non-depressed depressed depressed", "b b a"]
)
def test_find_condition_defaults_to_the_non_healthy_or_rarer_class(classes):
    names = classes.split()
    assert find_condition("", names, None).positive == names[-1]
    assert find_condition(names[0], names, None).positive == names[0]


def test_fit_screening_nearly_maximises_youden_index_for_shrunken_scores():
    rng = np.random.default_rng(0)
    predicted = rng.normal(8, 1.5, 900)
    true = (predicted + rng.normal(0, 3, 900)).round(1)
    bags = group_bags(make_rows(*true))
    labels = {bag.key: score for bag, score in zip(bags, true, strict=True)}
    outputs = {bag.key: score[None] for bag, score in zip(bags, predicted, strict=True)}
    training = TrainingSet(fit_rating("y", "regress", true, None), bags, [], labels)
    rule = fit_screening(Condition(12), training, outputs, "score")

    def compute_youden_index(threshold):
        return np.mean(predicted[true >= 12] >= threshold) + np.mean(predicted[true < 12] < threshold) - 1

    best_index = max(map(compute_youden_index, predicted))
    assert compute_youden_index(rule.threshold) > best_index - 0.06 > compute_youden_index(12) + 0.2
