"""The limits of sample rates, and the options of voice activity detection. This module does not import NumPy."""

from dataclasses import dataclass
from typing import Annotated

from voxmood.options import option

MIN_RATE, MAX_RATE = 4000, 768_000  # Hz


@dataclass(frozen=True)
class VadOptions:
    """The options of Kaldi's compute-vad, with its names and defaults."""

    vad_energy_threshold: Annotated[float, option("constant term of the log-energy threshold")] = 5.0
    vad_energy_mean_scale: Annotated[float, option("weight of the mean log energy in the threshold", ge=0)] = 0.5
    vad_frames_context: Annotated[int, option("frames of context on each side", ge=0, le=1_000_000)] = 0
    vad_proportion_threshold: Annotated[float, option("minimum fraction of loud context frames", ge=0, le=1)] = 0.6
