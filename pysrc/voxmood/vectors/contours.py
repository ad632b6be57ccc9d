from collections.abc import Sequence

import numpy as np

from voxmood.analysis.pitch import STEP_SECONDS, PitchTracks, Tracks
from voxmood.vectors.prosody import concatenate_speech
from voxmood.vectors.temporal_derivatives import compute_derivatives, compute_functionals, compute_log_correlations
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector


def compute_contours(utterances: Sequence[Tracks]) -> list[np.ndarray]:
    """Return two blocks: the functionals of the tracks' temporal derivatives, and the tracks' log correlations."""
    tracks, is_speech = concatenate_speech(utterances)
    is_voiced, frames = ~np.isnan(tracks.pitch_hz), np.arange(len(is_speech))
    semitones, harmonicity = (
        np.interp(frames, frames[is_voiced], track[is_voiced]) if is_voiced.any() else np.zeros(len(frames))
        for track in (12 * np.log2(tracks.pitch_hz / 100), tracks.harmonicity)
    )
    centroid = 12 * np.log2(tracks.centroid_hz / 100)
    tracks = tracks._replace(pitch_hz=semitones, harmonicity=harmonicity, centroid_hz=centroid)
    columns = np.stack([*tracks, is_voiced], axis=1, dtype=np.float32)
    functionals = compute_functionals(compute_derivatives(columns, is_speech, STEP_SECONDS))
    return [np.concatenate(functionals), compute_log_correlations(columns, is_speech)]


class Contours(Vector, frozen=True, tag="contours"):
    """The dynamics and correlations of pitch, level, periodicity and spectral shape."""

    analyser = PitchTracks()

    def compute(self, unit: UnitData) -> list[Block]:
        tracks = [Tracks(*matrix) for matrix in unit.analyses(self.analyser, self.front_end)]
        return list(map(Block, compute_contours(tracks)))
