import numpy as np
import pytest
import soundfile

from helpers import audio
from voxmood.audio import opus_decoder
from voxmood.audio.decoders import DecodeError
from voxmood.audio.recording import load_recording
from voxmood.data.utterances import AudioSource


def decode_file(path):
    with path.open("rb") as stream:
        return np.concatenate([block.samples for block in opus_decoder.decode_opus(stream)])


@pytest.mark.parametrize(("rate", "channels", "frame_count"), [(16000, 1, 140_001), (48000, 2, 9999), (8000, 1, 777)])
def test_decode_opus_matches_libsndfile(rate, channels, frame_count, tmp_path):
    speech = np.resize(audio.make_speech(3), frame_count)
    samples = np.column_stack([speech, speech[::-1]][:channels])
    soundfile.write(tmp_path / "a.opus", samples, rate, format="OGG", subtype="OPUS")
    expected, _ = soundfile.read(tmp_path / "a.opus", dtype="float32", always_2d=True)
    np.testing.assert_allclose(decode_file(tmp_path / "a.opus"), expected, atol=1e-4)


def test_load_recording_falls_back_without_libopus(tmp_path, monkeypatch):
    path = tmp_path / "a.opus"
    soundfile.write(path, audio.make_speech(2), 16000, format="OGG", subtype="OPUS")
    expected = decode_file(path)[:, 0]
    monkeypatch.setattr(opus_decoder, "_load_libopus", object)
    with pytest.raises(DecodeError):
        decode_file(path)
    np.testing.assert_allclose(load_recording(AudioSource(str(path)), 16000).samples, expected, atol=1e-4)
