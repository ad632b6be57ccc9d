"""The options of the front end: MFCCs, voice activity and frame post-processing."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from voxmood.audio.options import MIN_RATE, VadOptions
from voxmood.errors import UserError
from voxmood.options import option

WindowType = Literal["povey", "hamming", "hanning", "rectangular", "sine", "blackman"]

# The Kaldi options that are accepted only at their defaults, each with the reason.
_DEFAULT_ONLY_REASONS = {
    **dict.fromkeys(["vtln_warp", "vtln_map", "utt2spk"], "vocal tract length normalisation is not supported"),
    "htk_compat": "voice activity needs the energy in column 0",
    "subtract_mean": "voice activity needs raw energies (cmn_window subtracts means afterwards)",
    "channel": "channels are chosen by the sheet's channel column",
    "output_format": "features are always written as Kaldi archives",
    "write_utt2dur": "durations are written with the data directory",
    "debug_mel": "the filter bank is not printed",
}


@dataclass(frozen=True)
class MfccOptions:
    """The options of Kaldi's compute-mfcc-feats, with its names and defaults."""

    sample_frequency: Annotated[int, option("rate in Hz to resample audio to", ge=MIN_RATE, le=96000)] = 16000
    frame_length: Annotated[float, option("window length in milliseconds", ge=1, le=500)] = 25.0
    frame_shift: Annotated[float, option("step between windows in milliseconds", ge=1, le=1000)] = 10.0
    dither: Annotated[float, option("standard deviation of seeded noise, in 16-bit steps", ge=0)] = 1.0
    preemphasis_coefficient: Annotated[float, option("pre-emphasis coefficient", ge=0, le=1)] = 0.97
    remove_dc_offset: Annotated[bool, option("subtract each frame's mean")] = True
    window_type: Annotated[WindowType, option("window shape")] = "povey"
    blackman_coeff: Annotated[float, option("constant term of the Blackman window", ge=0, le=1)] = 0.42
    round_to_power_of_two: Annotated[bool, option("pad the FFT to a power of two")] = True
    snip_edges: Annotated[bool, option("keep only complete frames; otherwise reflect the signal's ends")] = True
    num_mel_bins: Annotated[int, option("number of triangular mel filters", ge=3, le=512)] = 23
    low_freq: Annotated[float, option("lower edge of the filters in Hz", ge=0)] = 20.0
    high_freq: Annotated[float, option("upper edge in Hz; if zero or less, an offset from the Nyquist frequency")] = 0.0
    num_ceps: Annotated[int, option("number of cepstra, including the 0th", ge=1)] = 13
    use_energy: Annotated[bool, option("log energy replaces the 0th cepstrum")] = True
    energy_floor: Annotated[float, option("minimum frame energy", ge=0)] = 0.0
    raw_energy: Annotated[bool, option("measure energy before pre-emphasis and windowing")] = True
    cepstral_lifter: Annotated[float, option("liftering constant; 0 disables liftering", ge=0)] = 22.0
    min_duration: Annotated[float, option("minimum utterance duration in seconds", ge=0)] = 0.0

    allow_downsample: Annotated[bool, option("no effect: audio is always resampled")] = False
    allow_upsample: Annotated[bool, option("no effect: audio is always resampled")] = False
    max_feature_vectors: Annotated[int, option("no effect: used only by Kaldi's online decoders")] = -1
    vtln_low: Annotated[float, option("no effect without a warp")] = 100.0
    vtln_high: Annotated[float, option("no effect without a warp")] = -500.0

    vtln_warp: Annotated[float, option("only the default is supported")] = 1.0
    vtln_map: Annotated[str, option("only the default is supported")] = ""
    utt2spk: Annotated[str, option("only the default is supported")] = ""
    htk_compat: Annotated[bool, option("only the default is supported")] = False
    subtract_mean: Annotated[bool, option("only the default is supported")] = False
    channel: Annotated[int, option("only the default is supported")] = -1
    output_format: Annotated[str, option("only the default is supported")] = "kaldi"
    write_utt2dur: Annotated[str, option("only the default is supported")] = ""
    debug_mel: Annotated[bool, option("only the default is supported")] = False

    def __post_init__(self) -> None:
        for name, reason in _DEFAULT_ONLY_REASONS.items():
            if getattr(self, name) != getattr(MfccOptions, name):
                raise UserError(f"{name.replace('_', '-')} cannot be changed: {reason}. Remove that option.")
        if self.num_ceps > self.num_mel_bins:
            raise UserError(f"num-ceps ({self.num_ceps}) exceeds num-mel-bins ({self.num_mel_bins}). Lower num-ceps.")
        if not self.low_freq < self.upper_edge_hz <= self.sample_frequency / 2:
            raise UserError(
                f"the mel filters would span {self.low_freq:g} to {self.upper_edge_hz:g} Hz. Set low-freq "
                f"below high-freq, and high-freq to at most {self.sample_frequency / 2:g}."
            )
        edges, spacing = self.mel_edges_hz, self.sample_frequency / self.fft_size
        if any((left // spacing + 1) * spacing >= right for left, right in zip(edges, edges[2:], strict=False)):
            raise UserError(
                f"with {self.num_mel_bins} mel filters, one falls between two FFT bins. "
                "Lower num-mel-bins or raise frame-length."
            )

    @property
    def window_samples(self) -> int:
        return int(self.sample_frequency * self.frame_length / 1000)

    @property
    def shift_samples(self) -> int:
        return int(self.sample_frequency * self.frame_shift / 1000)

    @property
    def shift_seconds(self) -> float:
        """The effective frame shift: an integer number of samples, so that frame times do not drift."""
        return self.shift_samples / self.sample_frequency

    @property
    def fft_size(self) -> int:
        length = self.window_samples
        return 1 << (length - 1).bit_length() if self.round_to_power_of_two else length

    @property
    def upper_edge_hz(self) -> float:
        return self.high_freq if self.high_freq > 0 else self.sample_frequency / 2 + self.high_freq

    @property
    def mel_edges_hz(self) -> list[float]:
        """Filter i rises from edge i to edge i+1 and falls to edge i+2. Edges are evenly spaced in mel."""
        low, high = math.log1p(self.low_freq / 700), math.log1p(self.upper_edge_hz / 700)
        steps = self.num_mel_bins + 1
        return [700 * math.expm1(low + (high - low) * step / steps) for step in range(steps + 1)]


@dataclass(frozen=True)
class FrameOptions:
    """The post-processing that is applied to stored MFCCs when they are read."""

    deltas: Annotated[int, option("order of the appended time derivatives", ge=0, le=5)] = 2
    delta_window: Annotated[int, option("frames on each side of a derivative", ge=1, le=100)] = 2
    cmn_window: Annotated[int, option("frames in the centred window of mean normalisation; 0 disables it", ge=0)] = 0
    voiced_only: Annotated[bool, option("drop the frames without voice activity")] = True
    first_coefficient: Annotated[int, option("drop the cepstra before this one", ge=0)] = 0

    def __post_init__(self) -> None:
        if self.cmn_window == 1:
            raise UserError("a cmn_window of 1 would zero every frame. Use 0 to disable it, or about 300.")


@dataclass(frozen=True)
class FrontEnd:
    """All the options that determine the stored features."""

    mfcc: MfccOptions = field(default_factory=MfccOptions)
    vad: VadOptions = field(default_factory=VadOptions)
    normalize_level: Annotated[bool, option("normalise the active speech level to -26 dBov")] = True
    cut_silence: Annotated[bool, option("trim leading and trailing silence, and shorten pauses to 0.3 s")] = False


@dataclass(frozen=True)
class FrontEndSpec:
    """An entry of the YAML's `front_ends`."""

    front_end: FrontEnd | None  # None selects the existing feats.scp of a Kaldi data directory
    frames: FrameOptions
