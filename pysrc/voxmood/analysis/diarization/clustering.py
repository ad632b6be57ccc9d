"""Two-speaker clustering of one recording's blocks, by their cepstra or by the level difference between channels.

In cepstral clustering, each speaker is a full-covariance Gaussian. A block is always scored by Gaussians fitted without
it and its neighbours, since in-sample scores would support any assignment. Nothing is pretrained, so the result does
not depend on the batch, the language or the model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxmood.analysis.diarization.speech_blocks import SpeechBlocks, segment_into_blocks
from voxmood.audio.recording import ChannelPowers

PRIOR_FRAMES = 40  # each speaker's Gaussian is shrunk towards the whole recording's
_INITIALISATIONS, _MAX_ITERATIONS = 5, 8
_CONTEXT_SECONDS = 1.0  # time constant of the neighbours' weights in the initial assignments
_FOLDS, _MAX_RUN_BLOCKS = 12, 12  # runs of consecutive blocks are assigned round-robin to the folds
_CHANGE_COST = 26  # log-likelihood penalty of a speaker change; doubled without a pause, and halved at a long one
_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.08, 0.28
_MIN_CHANGES = 5  # fewer indicate a change of task or mood, not a conversation
# From a logistic regression on simulated interviews and single speakers.
_GAIN_WEIGHT, _AGREEMENT_WEIGHT, _THRESHOLD = 8.2, 30.9, 32.1

_MAX_CHANNEL_RATIO_DB = 25  # a larger ratio between channels adds no information
_MIN_SEPARATION_DB, _MIN_SEPARATION_DEVIATIONS = 6, 4  # between the speakers' ratios; head movement causes less
_MIN_CHANNEL_CHANGES = 2
_CHANNEL_CHANGE_COST = 5  # in frames that unambiguously belong to one speaker


@dataclass(frozen=True)
class SpeakerAssignment:
    blocks: SpeechBlocks
    is_second: np.ndarray  # whether each block belongs to the second speaker
    log_ratios: np.ndarray  # each block's log-likelihood ratio of the second speaker to the first
    gain: float  # log-likelihood per frame, relative to a single Gaussian
    cost: float  # speaker-change penalty per frame

    @cached_property
    def changes(self) -> np.ndarray:
        return self.is_second[1:] != self.is_second[:-1]

    @property
    def evidence(self) -> float:
        """Positive if there are two speakers: two Gaussians fit better than one, and blocks agree with their turns."""
        if self.changes.sum() < _MIN_CHANGES:
            return -np.inf
        agreement = np.average((self.log_ratios > 0) == self.is_second, weights=self.blocks.sizes)
        return float(_GAIN_WEIGHT * (self.gain - 2 * self.cost) + _AGREEMENT_WEIGHT * agreement - _THRESHOLD)


def cluster_by_cepstra(blocks: SpeechBlocks) -> SpeakerAssignment:
    """Refine several initial assignments of `blocks` by Viterbi re-estimation, and return the best."""
    moments, frame_count = _compute_block_moments(blocks), blocks.sizes.sum()
    costs = _CHANGE_COST * np.select([blocks.gaps < _PAUSE_SECONDS, blocks.gaps < _LONG_PAUSE_SECONDS], [2, 1], 0.5)
    scorer, candidates = _HeldOutScorer(moments), []
    for is_second in _initialise_assignments(blocks, moments):
        visited: set[bytes] = set()
        while is_second.tobytes() not in visited and len(visited) < _MAX_ITERATIONS:
            visited.add(is_second.tobytes())
            scores = scorer(is_second)
            is_second = decode_viterbi(scores[1] - scores[0], costs)
            if is_second.all() or not is_second.any():
                break
        gain = (np.choose(is_second, scores).sum() - scorer.single_speaker_score) / frame_count
        cost = costs[is_second[1:] != is_second[:-1]].sum() / frame_count
        candidates.append(SpeakerAssignment(blocks, is_second, scores[1] - scores[0], float(gain), float(cost)))
    return max(candidates, key=lambda candidate: (candidate.changes.any(), candidate.gain - candidate.cost))


def cluster_by_channel(
    channel_powers: ChannelPowers, start: float, end: float, channel: int | None
) -> tuple[SpeechBlocks, np.ndarray] | None:
    """Return the blocks from `start` to `end` seconds, timed from `start`, and whether each is `channel`'s speaker.

    `channel` defaults to the loudest. Crosstalk is tolerated. Return None unless the power ratios show two speakers.
    """
    step = channel_powers.step_seconds
    powers = channel_powers.powers[round(start / step) : round(end / step)]
    if not len(powers):
        return None
    channel = int(powers.sum(axis=0).argmax()) if channel is None else channel
    target, others = powers[:, channel] + 1e-12, np.delete(powers, channel, axis=1).max(axis=1) + 1e-12
    frame_ratios = (10 * np.log10(target / others)).clip(-_MAX_CHANNEL_RATIO_DB, _MAX_CHANNEL_RATIO_DB)
    blocks = segment_into_blocks(np.arange(len(powers)) * step, frame_ratios, 10 * np.log10(target + others))
    if len(blocks.sizes) <= _MIN_CHANNEL_CHANGES:
        return None
    ratios = np.add.reduceat(blocks.features, blocks.edges[:-1]) / blocks.sizes
    low, high = np.percentile(ratios, [2, 98])
    for _ in range(5):  # k-means with two clusters
        if high - low < _MIN_SEPARATION_DB:
            return None
        is_target = ratios > (low + high) / 2
        low, high = (np.average(ratios[mask], weights=blocks.sizes[mask]) for mask in (~is_target, is_target))
    deviation = np.sqrt(np.average((ratios - np.where(is_target, high, low)) ** 2, weights=blocks.sizes))
    scores = blocks.sizes * ((2 * ratios - low - high) / (high - low)).clip(-1, 1)
    is_target = decode_viterbi(scores, np.full(len(scores) - 1, _CHANNEL_CHANGE_COST))
    is_separated = high - low >= max(_MIN_SEPARATION_DB, _MIN_SEPARATION_DEVIATIONS * deviation)
    return (blocks, is_target) if is_separated and np.diff(is_target).sum() >= _MIN_CHANNEL_CHANGES else None


def decode_viterbi(log_ratios: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the two-state Viterbi path, True for the state that positive `log_ratios` favour, with change `costs`."""
    margins = [float(log_ratios[0])]  # with two states, the difference between their scores is sufficient
    for log_ratio, cost in zip(log_ratios[1:].tolist(), costs.tolist(), strict=True):
        margins.append(log_ratio + min(max(margins[-1], -cost), cost))
    path = [margins.pop() > 0]
    for margin, cost in zip(reversed(margins), reversed(costs.tolist()), strict=True):
        path.append(margin > (-cost if path[-1] else cost))
    return np.array(path[::-1])


def _compute_block_moments(blocks: SpeechBlocks) -> np.ndarray:
    """Return (blocks, d + 1, d + 1): the sum of x x' over each block, for whitened frames x with a 1 appended."""
    centred = blocks.features - blocks.features.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    whitened = centred @ (axes / np.sqrt(variances + 1e-6 * variances.max() + 1e-12))
    frames = np.column_stack([whitened, np.ones(len(centred))])
    return np.array([block.T @ block for block in np.split(frames, blocks.edges[1:-1])])


def _initialise_assignments(blocks: SpeechBlocks, moments: np.ndarray) -> np.ndarray:
    """Return (initialisations, blocks) splits along the most autocorrelated directions, as turns outlast phones."""
    rows, columns = np.triu_indices(moments.shape[1] - 1)
    is_diagonal = rows == columns
    second_order = (moments[:, rows, columns] - np.outer(blocks.sizes, is_diagonal)) * np.where(is_diagonal, 0.25, 0.35)
    statistics = np.column_stack([moments[:, -1, :-1], second_order, blocks.sizes])
    # Sum the statistics and frame counts before and after each block, weighted by exp(-distance).
    decays = np.exp(-np.diff(blocks.spans.mean(axis=1)) / _CONTEXT_SECONDS)
    before, after = np.zeros_like(statistics), np.zeros_like(statistics)
    for index, decay in enumerate(decays):
        before[index + 1] = decay * (before[index] + statistics[index])
        after[-index - 2] = decays[-index - 1] * (after[-index - 1] + statistics[-index - 1])
    context = before + statistics + after
    cross_covariance = (before[:, :-1] / context[:, -1:]).T @ after[:, :-1]
    directions = np.linalg.eigh(cross_covariance + cross_covariance.T)[1][:, -_INITIALISATIONS:]
    return (context[:, :-1] @ directions > 0).T


class _HeldOutScorer:
    def __init__(self, moments: np.ndarray) -> None:
        block_count, self._dimension = moments.shape[:2]
        self._moments, self._frame_counts = moments.reshape(block_count, -1), moments[:, -1, -1]
        self._folds = np.arange(block_count) // np.clip(block_count // (2 * _FOLDS), 1, _MAX_RUN_BLOCKS) % _FOLDS
        self._training_masks = (self._folds != np.arange(_FOLDS)[:, None]).astype(float)
        self._totals = self._training_masks @ self._moments
        self.single_speaker_score = self._score_blocks(self._totals).sum()

    def __call__(self, is_second: np.ndarray) -> np.ndarray:
        """Return the (2, blocks) log-likelihoods under each speaker's Gaussian, fitted on the other folds."""
        second = (self._training_masks * is_second) @ self._moments
        prior = PRIOR_FRAMES * self._totals / self._totals[:, -1:]
        return np.array([self._score_blocks(self._totals - second + prior), self._score_blocks(second + prior)])

    def _score_blocks(self, sums: np.ndarray) -> np.ndarray:
        """Sum -(x' inverse(M) x + log det M) / 2 over each block, where M is the mean of x x' in its fold's `sums`."""
        from scipy.linalg import lapack  # a third of the time of NumPy's inverse and determinant

        means = (sums / sums[:, -1:]).reshape(_FOLDS, self._dimension, self._dimension) + 1e-4 * np.eye(self._dimension)
        inverse_factors = np.array([lapack.dtrtri(factor, lower=True)[0] for factor in np.linalg.cholesky(means)])
        log_determinants = -2 * np.log(inverse_factors.diagonal(0, 1, 2)).sum(axis=1)
        quadratic = self._moments @ (inverse_factors.mT @ inverse_factors).reshape(_FOLDS, -1).T
        held_out = quadratic[np.arange(len(quadratic)), self._folds]
        return -0.5 * (held_out + self._frame_counts * log_determinants[self._folds])
