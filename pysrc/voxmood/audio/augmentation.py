"""Audio augmentation: simulated reverberation, noise, microphones, band limits, codecs and overload.

The degradations `noise`, `room` and `phone` are the report's fixed conditions. Any other string seeds a random
combination, for training. Its ranges are wide because a model becomes invariant only to the variation that it sees.
"""

import zlib

import numpy as np
from numpy.random import Generator
from scipy import fft, signal

from voxmood.audio.level import compute_active_level_db
from voxmood.errors import UnusableError

_EFFECT_PROBABILITIES = {"room": 0.5, "noise": 0.7, "microphone": 0.7, "band": 0.35, "codec": 0.3, "overload": 0.15}
_OCTAVES = np.log2([62.5, 125, 250, 500, 1000, 2000, 4000, 8000])
_TAPS = 512  # length of the microphone and band-pass filters
_NOISE_PERIOD = 1 << 17  # samples


def apply_degradation(samples: np.ndarray, rate: int, degradation: str) -> np.ndarray:
    """Return a float32 copy of `samples` with `degradation` applied. It is deterministic and has the same length."""
    if (level_db := compute_active_level_db(samples, rate)) is None:
        raise UnusableError("no active speech to augment; check the recording and its times")
    wave = samples * _to_gain(-level_db)  # the active speech power is now 1
    rng, hertz = np.random.default_rng(zlib.crc32(degradation.encode())), fft.rfftfreq(_TAPS, 1 / rate).clip(1)
    match degradation:
        case "noise":
            wave = wave + _generate_noise(wave, rate, "stationary", 0.5, rng) * _to_gain(-15)
        case "room":
            wave = _apply_filter(wave, _generate_room_response(rate, 0.6, 0, rng))
        case "phone":
            wave = _apply_mu_law(_apply_gains(wave, _build_band_pass(hertz, 300, 3400, 8, 40)), bits=8)
            wave = _apply_gains(wave, hertz < 4000)  # the codec's noise is band-limited too
        case _:
            wave = _apply_random_effects(wave, rate, hertz, rng)
    return (wave * _to_gain(level_db)).astype(np.float32, copy=False)


def _apply_random_effects(wave: np.ndarray, rate: int, hertz: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply at least one effect, in the order of the signal chain."""
    effects: set[str] = set()
    while not effects:
        effects = {name for name, probability in _EFFECT_PROBABILITIES.items() if rng.random() < probability}
    if "room" in effects:
        wave = _apply_filter(wave, _generate_room_response(rate, rng.uniform(0.15, 1.2), rng.uniform(-12, 12), rng))
    if "noise" in effects:
        kind, slope = rng.choice(["stationary", "modulated", "babble"]), rng.uniform(-0.1, 1)
        wave = wave + _generate_noise(wave, rate, kind, slope, rng) * _to_gain(-rng.uniform(5, 30))
    gains = _generate_equaliser(hertz, 5, 2, rng) if "microphone" in effects else np.ones(len(hertz))
    if "band" in effects:
        low_hz, high_hz = rng.uniform(50, 400), rng.choice([rng.uniform(3200, 4000), rng.uniform(4000, 7500)])
        gains *= _build_band_pass(hertz, low_hz, high_hz, rng.uniform(4, 12), rng.uniform(16, 80))
    if effects & {"microphone", "band"}:
        wave = _apply_gains(wave, gains)
    if "overload" in effects:
        limit = np.float32(np.abs(wave).max() * rng.uniform(0.2, 0.7))
        wave = limit * np.tanh(wave / limit)
    if "codec" not in effects:
        return wave
    if rng.random() < 0.4:
        return _apply_mu_law(wave, rng.uniform(5, 8))
    return _apply_transform_codec(wave, rng.uniform(0.4, 1.5))


def _to_gain(decibels: float) -> np.float32:
    return np.float32(10 ** (decibels / 20))


def _apply_filter(wave: np.ndarray, response: np.ndarray, delay: int = 0) -> np.ndarray:
    """Convolve with the impulse `response`, remove its `delay` in samples, and restore the input's power."""
    filtered = signal.oaconvolve(wave, response.astype(np.float32))[delay : delay + len(wave)]
    return filtered * np.sqrt((wave @ wave) / (filtered @ filtered))


def _apply_gains(wave: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Apply a zero-phase FIR filter whose magnitude response is `gains`."""
    return _apply_filter(wave, np.roll(fft.irfft(gains), _TAPS // 2) * np.hanning(_TAPS), _TAPS // 2)


def _generate_equaliser(hertz: np.ndarray, ripple_db: float, tilt_db: float, rng: Generator) -> np.ndarray:
    """Return gains at `hertz` with a random tilt per octave, and a random peak or dip about every octave."""
    knots = _OCTAVES + rng.uniform(-0.4, 0.4, len(_OCTAVES))
    decibels = rng.normal(0, ripple_db, len(knots)) + rng.normal(0, tilt_db) * (knots - knots.mean())
    return 10 ** (np.interp(np.log2(hertz), knots, decibels) / 20)


def _build_band_pass(hertz: np.ndarray, low_hz: float, high_hz: float, rise: float, fall: float) -> np.ndarray:
    """Return Butterworth gains at `hertz`. `rise` and `fall` are twice the orders of the two edges."""
    return (1 + (low_hz / hertz) ** rise) ** -0.5 * (1 + (hertz / high_hz) ** fall) ** -0.5


def _generate_room_response(rate: int, rt60_seconds: float, direct_ratio_db: float, rng: Generator) -> np.ndarray:
    """Return a direct path `direct_ratio_db` above reflections that grow denser and decay, high frequencies first."""
    times = np.arange(int(rt60_seconds * rate)) / rate
    density = np.minimum(1, 0.02 + (times / 0.05) ** 2)
    reflections = rng.standard_normal(len(times)) * (rng.random(len(times)) < density) / np.sqrt(density)
    low_band = signal.lfilter([0.4], [1, -0.6], reflections)
    decay = 10 ** (-3 * times / rt60_seconds) * (times > 0.002)
    response = low_band * decay + (reflections - low_band) * decay ** rng.uniform(1, 2)
    response[0] = np.linalg.norm(response) * _to_gain(direct_ratio_db)
    return response


def _generate_noise(wave: np.ndarray, rate: int, kind: str, slope: float, rng: Generator) -> np.ndarray:
    """Return unit-power noise as long as `wave`. A spectral `slope` of 0 is white and 1 is brown."""
    size = min(_NOISE_PERIOD, fft.next_fast_len(len(wave), True))
    hertz = fft.rfftfreq(size, 1 / rate).clip(50)
    if kind == "babble":
        noise = np.sum([_generate_babble_voice(wave, size, rng) for _ in range(rng.integers(3, 12))], axis=0)
        gains = _generate_equaliser(hertz, 3, 2, rng)
    else:
        noise, gains = rng.standard_normal(size, np.float32), _generate_equaliser(hertz, 3, 0, rng) * hertz**-slope
    noise = fft.irfft(fft.rfft(noise) * gains.astype(np.float32), size)
    if kind == "modulated":
        gains_db = rng.normal(0, rng.uniform(2, 8), 2 + int(size / rate * rng.uniform(0.5, 8)))
        noise = noise * 10 ** (np.interp(np.linspace(0, len(gains_db) - 1, size), range(len(gains_db)), gains_db) / 20)
    return np.resize((noise / (noise.std() + 1e-12)).astype(np.float32), len(wave))


def _generate_babble_voice(wave: np.ndarray, size: int, rng: Generator) -> np.ndarray:
    """Return `size` samples of `wave`, interpolated linearly at a random offset, direction and speed."""
    positions = rng.integers(len(wave)) + np.arange(size) * rng.choice([-1, 1]) * 2 ** rng.uniform(-1, 0.7)
    indices = np.floor(positions).astype(int)
    fraction = (positions - indices).astype(np.float32)
    return (1 - fraction) * wave[indices % len(wave)] + fraction * wave[(indices + 1) % len(wave)]


def _apply_mu_law(wave: np.ndarray, bits: float) -> np.ndarray:
    scale, step = np.abs(wave).max() / 255, np.float32(np.log(256) / 2 ** (bits - 1))
    return np.sign(wave) * np.expm1(np.round(np.log1p(np.abs(wave) / scale) / step) * step) * scale


def _apply_transform_codec(wave: np.ndarray, relative_step: float) -> np.ndarray:
    """Quantise DCT frames in 16 bands, in steps relative to each band's scale. Like MP3, this leaves spectral holes."""
    spectra = fft.dct(np.pad(wave, (0, -len(wave) % 320)).reshape(-1, 320), norm="ortho").reshape(-1, 16, 20)
    scales = spectra.std(axis=2, keepdims=True)
    steps = np.float32(relative_step) * (scales + 0.02 * scales.max(axis=1, keepdims=True)) + 1e-9
    return fft.idct((np.round(spectra / steps) * steps).reshape(-1, 320), norm="ortho").ravel()[: len(wave)]
