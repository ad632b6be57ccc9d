"""Synthetic signals, and writers of audio files."""

from pathlib import Path

import numpy as np

RATE = 16000
_FORMANTS = [(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (300, 870, 2240), (570, 840, 2410)]


def _filter_signal(signal: np.ndarray, compute_gain, rate: int) -> np.ndarray:
    hertz = np.fft.rfftfreq(len(signal), 1 / rate)
    filtered = np.fft.irfft(np.fft.rfft(signal) * compute_gain(hertz), len(signal))
    return filtered / filtered.std()


def make_vowel(seconds: float, seed: int = 0, rate: int = RATE) -> np.ndarray:
    """Return a sustained vowel with pitch jitter and aspiration noise, at about -26 dBov."""
    rng = np.random.default_rng(seed)
    sample_count = round(seconds * rate)
    jitter = _filter_signal(rng.standard_normal(sample_count), lambda hertz: 1 / (1 + (hertz / 10) ** 2), rate)
    phase = np.cumsum(rng.uniform(100, 220) * (1 + 0.006 * jitter)) / rate
    source = phase % 1 - 0.5 + 0.01 * rng.standard_normal(sample_count)
    formants = _FORMANTS[seed % len(_FORMANTS)]
    voiced = _filter_signal(source, lambda hertz: 0.05 + sum(1 / np.hypot(1, (hertz - f) / 60) for f in formants), rate)
    return (0.05 * voiced).astype(np.float32)


def make_speech(seconds: float, seed: int = 0, rate: int = RATE) -> np.ndarray:
    """Return syllables of varied vowels, with pauses and low background noise, quantised to 16 bits."""
    rng = np.random.default_rng(seed)
    samples = 2e-4 * rng.standard_normal(round(seconds * rate))
    start = 0
    while start < len(samples):
        syllable = make_vowel(rng.uniform(0.12, 0.3), int(rng.integers(1 << 30)), rate)
        syllable = (syllable * np.hanning(len(syllable)) ** 0.5)[: len(samples) - start]
        samples[start : start + len(syllable)] += rng.uniform(0.5, 1.5) * syllable
        start += len(syllable) + round(rate * rng.choice([0, 0, 0.05, 0.4]))
    return quantise_samples(samples, 16)


def make_sentence(seed: int = 0) -> np.ndarray:
    """Return about 2 s of syllables, with no pause or background noise."""
    rng = np.random.default_rng(seed)
    vowels = [make_vowel(rng.uniform(0.12, 0.3), int(rng.integers(1 << 30))) for _ in range(10)]
    return np.concatenate([vowel * np.hanning(len(vowel)) * rng.uniform(1, 2) for vowel in vowels], dtype=np.float32)


def make_noise(seconds: float, slope: float = 0, seed: int = 0) -> np.ndarray:
    """Return noise whose power is frequency ** -`slope`: 0 is white, 1 pink and 2 brown."""
    white = np.random.default_rng(seed).standard_normal(round(seconds * RATE))
    return (0.05 * _filter_signal(white, lambda hertz: np.maximum(hertz, 1) ** (-slope / 2), RATE)).astype(np.float32)


def make_tone(seconds: float, hertz: float, rate: int = RATE) -> np.ndarray:
    return (0.1 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def quantise_samples(samples: np.ndarray, bits: int) -> np.ndarray:
    return (np.round(samples * 2 ** (bits - 1)) / 2 ** (bits - 1)).astype(np.float32)


def write_audio(path: Path, samples: np.ndarray, rate: int = RATE, **options: str) -> Path:
    """Write through libsndfile. `options` are its `format` and `subtype`."""
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def write_encoded(path: Path, samples: np.ndarray, codec: str, rate: int = RATE, **options: str) -> Path:
    """Write mono samples, or (frames, 2), through FFmpeg. The suffix of `path` selects the container."""
    import av

    layout = "mono" if samples.ndim == 1 else "stereo"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
