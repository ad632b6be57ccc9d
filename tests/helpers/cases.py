"""Simulated held-out cases, for tests of metrics and verdicts."""

import numpy as np

from voxmood.data.bags import Bag
from voxmood.evaluation.metric_tables import Scope
from voxmood.evaluation.predictions import Case, Prediction
from voxmood.evaluation.results import evaluate_predictions
from voxmood.evaluation.verdicts import judge_results


def make_cases(predicted, true, speakers=None):
    """A score's class is its quotient by 2."""
    speakers = range(len(true)) if speakers is None else speakers
    return [
        Case(Bag(str(i), str(i), f"s{speaker}", ()), Prediction(x, str(int(x // 2)), {}), y, str(int(y // 2)))
        for i, (x, y, speaker) in enumerate(zip(predicted, true, speakers, strict=True))
    ]


def simulate_scores(seed, size=80, noise=1.0):
    rng = np.random.default_rng(seed)
    true = rng.uniform(0, 8, size)
    return np.clip(true + rng.normal(0.3, noise, size), 0, 7.9), true


def judge_systems(systems, set_name="test", metric="rmse", tuning_sets=frozenset(), visits=None):
    results = evaluate_predictions({Scope(set_name, "all"): systems}, metric, tuning_sets, set(), visits or {})
    return judge_results(results, visits or {}, {}, set())
