import math

import pytest

from voxmood.analysis.options import FrameOptions, FrontEnd, FrontEndSpec
from voxmood.model.flags import (
    Conditions,
    TrainingAudio,
    compute_flags,
    describe_shift,
    describe_training_audio,
    select_flag_inputs,
)

CLEAN = Conditions(speech_seconds=10, bandwidth_hz=8000, clipped_fraction=0, speech_to_noise_db=40, decay_seconds=0.2)
TRAINING = describe_training_audio([CLEAN._replace(speech_to_noise_db=decibels) for decibels in range(35, 46)])
CAUSES = {
    "noisy": {"speech_to_noise_db": 20},
    "reverberant": {"decay_seconds": 0.4},
    "narrow_band": {"bandwidth_hz": 3500},
}


@pytest.mark.parametrize("cause", CAUSES)
def test_compute_flags_names_cause_if_degraded_or_without_degradation_model(cause):
    audio = CLEAN._replace(**CAUSES[cause])
    assert compute_flags(audio, TRAINING, False, interval_scale=None) == [cause]
    assert compute_flags(audio, TRAINING, False, interval_scale=1.5) == ["degraded", cause]
    assert compute_flags(audio, TRAINING, False, interval_scale=1.1) == []


@pytest.mark.parametrize("interval_scale", [None, 1.0])
@pytest.mark.parametrize(("training_fraction", "threshold"), [(0, 0.02), (0.015, 0.03), (0.6, 0.05), (None, 0.05)])
def test_compute_flags_raises_clipped_for_every_model(training_fraction, threshold, interval_scale):
    rows = [CLEAN._replace(clipped_fraction=training_fraction)]
    training = None if training_fraction is None else describe_training_audio(rows)
    for fraction, expected in ((threshold - 0.002, []), (threshold + 0.002, ["clipped"]), (0.55, ["clipped"])):
        assert compute_flags(CLEAN._replace(clipped_fraction=fraction), training, False, interval_scale) == expected


def test_describe_training_audio_stores_no_exact_value_of_a_recording():
    """Of 21 recordings, the 5th, 10th and 90th percentiles are the 2nd, 3rd and 19th values."""
    rows = [Conditions(10.123 + i, 7001.5 + 40 * i, 0, 30.456 + i, 0.2017 + i / 100) for i in range(21)]
    assert describe_training_audio(rows) == TrainingAudio(
        (7080, 7730), 0.02, 5.5, {"speech_to_noise_db": (32, 49), "decay_seconds": (0.22, 0.39)}
    )


def test_compute_flags_ignores_unmeasured_conditions():
    unknown = CLEAN._replace(speech_to_noise_db=math.nan, decay_seconds=math.nan)
    assert compute_flags(unknown, TRAINING, False, None) == describe_shift([unknown] * 10, TRAINING) == []
    assert compute_flags(CLEAN._replace(**CAUSES["noisy"]), describe_training_audio([unknown]), False, None) == []


def test_describe_shift_requires_minimum_fraction_and_batch_size():
    noisy = CLEAN._replace(**CAUSES["noisy"])
    assert describe_shift([noisy] * 7 + [CLEAN] * 3, TRAINING) == [
        "noisier (speech to noise 20 dB, against 36 dB to 44 dB)"
    ]
    assert describe_shift([noisy, CLEAN] * 5, TRAINING) == describe_shift([noisy] * 3, TRAINING) == []


@pytest.mark.parametrize(
    ("inputs", "ubms", "expected"),
    [
        pytest.param({}, {"iv": "first"}, (None, None), id="no audio"),
        pytest.param({"prosody": "second"}, {"iv": "first"}, ("second", None), id="unread front end"),
        pytest.param({"a": "second", "b": "first"}, {}, ("first", None), id="configuration order"),
        pytest.param({"prosody": "first"}, {"iv": "first"}, ("first", "iv"), id="unread UBM on a read front end"),
        pytest.param({"iv": "first"}, {"unread": "first", "iv": "first"}, ("first", "iv"), id="read UBM is preferred"),
        pytest.param({"iv": "kaldi"}, {"iv": "kaldi"}, (None, "iv"), id="Kaldi features have no audio quality"),
        pytest.param({"iv": "kaldi", "a": "second"}, {"iv": "kaldi"}, ("second", "iv"), id="different front ends"),
    ],
)
def test_select_flag_inputs_uses_only_features_that_system_reads(inputs, ubms, expected):
    computed = FrontEndSpec(FrontEnd(), FrameOptions())
    front_ends = {"kaldi": FrontEndSpec(None, FrameOptions()), "first": computed, "second": computed}
    assert select_flag_inputs(front_ends, inputs, ubms) == expected
