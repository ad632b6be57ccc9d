"""Whether speech adds to a shortcut: the partial correlation of held-out predictions with the truth.

This tests the same hypothesis as the gain of a model of both, with far more power (Pepe et al. 2013).
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from voxmood.evaluation.metrics import compute_agreement_statistics, is_constant
from voxmood.evaluation.predictions import Case
from voxmood.intervals import Estimate, SpeakerSample
from voxmood.training.stacking import to_centred_logits

MAX_TERMS_PER_SPEAKER = 1 / 3


def _stack_outputs(cases: Sequence[Case], classes: Sequence[str]) -> np.ndarray:
    """Return (bags, 1) scores or, if there are `classes`, (bags, classes) logits."""
    if not classes:
        return np.array([[case.prediction.score] for case in cases])
    rows = [[case.prediction.probabilities.get(name, 0.0) for name in classes] for case in cases]
    return to_centred_logits(np.array(rows))


def estimate_added_correlation(
    final: Sequence[Case], reference: Sequence[Case], confounds: Iterable[Mapping[str, np.ndarray]]
) -> Estimate | None:
    """Adjust for the predictions `reference`, and for as many of `confounds` (vectors by bag key) as the sample allows.

    A model of a confound is imperfect, and speech that only reveals the confound would otherwise seem to add to it.
    Return None if `final` is constant, or if nothing is left to predict.
    """
    by_key = {case.bag.key: case for case in reference}
    if not (final := [case for case in final if case.bag.key in by_key]) or is_constant(final):
        return None
    classes = sorted({str(case.true_label) for case in final}) if np.isnan(final[0].true_score) else []
    truth = np.array([[float(case.true_label == name) for name in classes] or [case.true_score] for case in final])
    design = np.column_stack([np.ones(len(final)), _stack_outputs([by_key[c.bag.key] for c in final], classes)])
    groups = [case.bag.group for case in final]
    for vectors in confounds:
        missing = np.nan * next(iter(vectors.values()))
        terms = np.array([vectors.get(case.bag.key, missing) for case in final], float)
        extended = np.column_stack([design, np.nan_to_num(terms), np.isnan(terms)])
        extended /= np.abs(extended).max(axis=0).clip(1e-12)
        if np.linalg.matrix_rank(extended, rtol=1e-9) - 1 <= MAX_TERMS_PER_SPEAKER * len(set(groups)):
            design = extended
    columns = np.column_stack([_stack_outputs(final, classes), truth])
    coefficients, _, rank, _ = np.linalg.lstsq(design, columns, rcond=1e-9)
    x, y = np.split(columns - design @ coefficients, 2, axis=1)
    if rank >= len(set(groups)) or y.std() <= 1e-6 * truth.std():
        return None
    sample = SpeakerSample(np.repeat(groups, truth.shape[1]).tolist(), final[0].is_cross_validated, int(rank) - 1)
    statistic = compute_agreement_statistics(sample, x.ravel(), y.ravel())["pearson"]
    return None if np.isnan(statistic.values[0]) else sample.estimate_statistic(statistic)
