"""Selection, gating and `final` on arrays, with no experiment on disk."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from voxmood.data.bags import Bag, Unit
from voxmood.data.labels import Rating, Scale
from voxmood.learners import Glm, Ridge, Svm
from voxmood.training.fusion import compute_margin, fit_final
from voxmood.training.grid_search import GateSystem, InputVectors, VectorSystemTrainer
from voxmood.training.specs import FinalSpec, VectorCandidate, VectorInputOptions, VectorSystemSpec
from voxmood.training.training_set import TrainingSet, list_units

RATING = Rating("score", ("low", "high"), Scale(-50, 50, ("low", "high"), (0.0,), 0.0), (-1.0, 1.0))
BAGS = [Bag(f"b{i:02}", f"b{i:02}", f"s{i // 2}", (Unit(f"b{i:02}", "", (f"b{i:02}",)),)) for i in range(72)]
TRAIN, HELD_OUT = BAGS[:60], BAGS[60:]
FOLDS = [TRAIN[:20], TRAIN[20:40], TRAIN[40:]]


def make_dataset(seed=0):
    """Return a training set and two inputs: `signal` is correlated with the score, and `noise` is not."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=len(BAGS))
    arrays = {"signal": scores[:, None] + rng.normal(size=(len(BAGS), 4)), "noise": rng.normal(size=(len(BAGS), 4))}
    inputs = {name: {bag.key: row[None] for bag, row in zip(BAGS, rows, strict=True)} for name, rows in arrays.items()}
    return TrainingSet(RATING, TRAIN, FOLDS, dict(zip([bag.key for bag in BAGS], scores, strict=True))), inputs


def make_trainer(training, inputs, *candidates, predicts="score", gates=None):
    spec = VectorSystemSpec(predicts, (), candidates)
    return VectorSystemTrainer(spec, training, lambda name, _: InputVectors(inputs[name]), gates or {})


def train_system(training, inputs, learner, gate_mode=None):
    gates, use = {}, VectorInputOptions(gate="present", gate_mode=gate_mode) if gate_mode else VectorInputOptions()
    use = replace(use, relevance=getattr(learner, "private_rank", 0) > 0)  # as in the default's `markers`
    if gate_mode:
        candidate = VectorCandidate("signal", "", Svm())
        gate = make_trainer(training, inputs, candidate, predicts="presence")
        gates["present"] = GateSystem(
            gate.run_grid_search(list_units(HELD_OUT)).predictions, partial(gate.cross_validate, candidate)
        )
    return make_trainer(training, inputs, VectorCandidate("signal", "", learner, use), gates=gates).run_grid_search(
        list_units(HELD_OUT)
    )


@pytest.mark.parametrize("use_dev", [False, True])
@pytest.mark.parametrize(
    ("learner", "gate_mode"),
    [
        (Ridge(clip=2), None),
        (Ridge(private_rank=0.5), None),
        (Svm(pca=2, kernel="rbf"), None),
        (Glm(), "hard"),
        (Glm(), "soft"),
    ],
)
def test_grid_search_does_not_leak_labels_or_vectors_of_the_validation_fold(learner, gate_mode, use_dev):
    training, inputs = make_dataset()
    training, fold = (replace(training, dev=HELD_OUT), HELD_OUT) if use_dev else (training, FOLDS[0])
    before = train_system(training, inputs, learner, gate_mode).predictions
    flipped = replace(training, labels=training.labels | {bag.key: -training.labels[bag.key] for bag in fold})
    inputs["signal"][fold[0].key] = inputs["signal"][fold[0].key] + 30
    after = train_system(flipped, inputs, learner, gate_mode).predictions
    changed_keys = {key for key in before if before[key] != after[key]}
    assert changed_keys & {bag.key for bag in fold} == {fold[0].key}
    assert use_dev or changed_keys > {bag.key for bag in FOLDS[1]}  # their predictors were fitted on the modified fold


@pytest.mark.parametrize("seed", range(3))
def test_grid_search_selects_informative_input_and_reports_out_of_fold_rmse(seed):
    training, inputs = make_dataset(seed)
    candidates = [VectorCandidate(name, name, Ridge()) for name in ("noise", "signal")]
    trained = make_trainer(training, inputs, *candidates).run_grid_search(list_units(HELD_OUT))
    assert (trained.system.input, trained.search_result.best_index) == ("signal", 1)
    errors = [trained.predictions[bag.key][0] - training.labels[bag.key] for bag in TRAIN]
    assert trained.search_result.candidate_scores[1].value == pytest.approx(np.sqrt(np.mean(np.square(errors))))


@pytest.mark.parametrize("rule", ["stack", "best_of"])
def test_fit_final_keeps_informative_system_without_held_out_labels(rule):
    training, inputs = make_dataset()
    predictions = {
        name: make_trainer(training, inputs, VectorCandidate(name, "", Ridge()))
        .run_grid_search(list_units(HELD_OUT))
        .predictions
        for name in inputs
    }
    train_only = replace(training, labels={bag.key: training.labels[bag.key] for bag in TRAIN})
    final, _ = fit_final(FinalSpec(rule, ("noise", "signal")), train_only, predictions, dict.fromkeys(inputs, "score"))
    weights = dict(zip(final.members, final.stack.weights, strict=True))
    assert weights["signal"] == pytest.approx(1, abs=0.2)
    assert weights.get("noise", 0) < 0.3
    outputs = final.predict(predictions, RATING)
    errors = [abs(outputs[bag.key][0] - training.labels[bag.key]) for bag in TRAIN]
    assert np.quantile(errors, 0.9) <= compute_margin(final.members, train_only, predictions, {}) < max(errors)


def test_fit_final_keeps_a_within_speaker_signal_of_few_speakers():
    rng, keys = np.random.default_rng(0), [f"b{index:03}" for index in range(240)]
    bags = [Bag(key, key, f"s{index // 40}", (Unit(key, "", (key,)),)) for index, key in enumerate(keys)]
    signal = rng.normal(0, 0.48, 240)
    labels = dict(zip(keys, signal + rng.normal(0, 0.88, 240), strict=True))
    training = TrainingSet(RATING, bags, [bags[:120], bags[120:]], labels)
    predictions = {"a": dict(zip(keys, signal[:, None], strict=True))}
    final = fit_final(FinalSpec("stack", ("a",)), training, predictions, {"a": "score"})[0]
    assert final.stack.weights[0] == pytest.approx(1, abs=0.25)
