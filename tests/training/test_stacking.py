import numpy as np
import pytest
from scipy.special import softmax

from voxmood.training.stacking import compute_conformal_margin, stack_classes, stack_scores


def test_stack_scores_zeroes_uninformative_and_reversed_systems_and_rescales_shrunk_one():
    rng = np.random.default_rng(0)
    scores = rng.normal(20, 5, 400)
    outputs = np.array([scores / 2 + rng.normal(0, 0.3, 400), rng.normal(20, 5, 400), -scores])[:, :, None]
    stack = stack_scores(outputs, scores, np.ones(400))
    np.testing.assert_allclose(stack.weights, [2, 0, 0], atol=0.06)
    assert np.abs(stack.predict(outputs)[:, 0] - scores).mean() < 0.7


def test_stack_scores_predicts_the_mean_without_signal():
    rng, ratios = np.random.default_rng(1), []
    for _ in range(60):
        scores, outputs = rng.normal(size=1040), rng.normal(0, 0.5, (5, 1040, 1))
        predicted = stack_scores(outputs[:, :40], scores[:40], np.ones(40)).predict(outputs[:, 40:])[:, 0]
        ratios.append(np.linalg.norm(predicted - scores[40:]) / np.linalg.norm(scores[:40].mean() - scores[40:]))
    assert np.mean(ratios) < 1.01


def test_stack_scores_is_invariant_to_repeated_recordings():
    rng = np.random.default_rng(2)
    scores = rng.normal(size=20)
    outputs = (scores + rng.normal(size=20))[None, :, None]
    repeated = stack_scores(np.tile(outputs, (1, 50, 1)), np.tile(scores, 50), np.full(1000, 1 / 50))
    np.testing.assert_allclose(repeated.weights, stack_scores(outputs, scores, np.ones(20)).weights)


def test_stack_classes_calibrates_overconfident_probabilities_for_uniform_prior():
    rng = np.random.default_rng(3)
    classes = rng.choice(3, 6000, p=[0.7, 0.2, 0.1])
    logits = np.eye(3)[classes] + rng.standard_normal((6000, 3))  # their softmax is the true posterior
    outputs = softmax(1.6 * logits + [0.5, 0, 0], axis=1)[None]
    calibrated = stack_classes(outputs, classes, np.ones(6000)).predict(outputs)
    assert np.abs(outputs[0] - softmax(logits, axis=1)).mean() > 0.07
    assert np.abs(calibrated - softmax(logits, axis=1)).mean() < 0.02


def test_conformal_margin_reaches_coverage_with_few_speakers():
    errors = np.random.default_rng(4).standard_t(3, (3000, 26))
    is_covered = [abs(row[0]) <= compute_conformal_margin(row[1:], np.ones(25), 0.9) for row in errors]
    assert np.mean(is_covered) == pytest.approx(24 / 26, abs=0.015)


@pytest.mark.parametrize("direction", [1, -1])
def test_stack_scores_fits_increasing_curve_to_skewed_scores(direction):
    rng = np.random.default_rng(5)
    latent = rng.normal(size=1200)
    scores, outputs = direction * np.exp(0.6 * latent) + rng.normal(0, 0.1, 1200), direction * latent[None, :, None]
    stack = stack_scores(outputs[:, :200], scores[:200], np.ones(200))
    linear_fit = np.polyval(np.polyfit(latent[:200], scores[:200], 1), latent[200:])
    assert np.std(stack.predict(outputs[:, 200:])[:, 0] - scores[200:]) < 0.6 * np.std(linear_fit - scores[200:])
    extrapolated = stack.predict(np.linspace(-50, 50, 999)[None, :, None])[:, 0]
    assert (np.diff(extrapolated) > 0).all()
    assert np.abs(extrapolated).max() < 100


def test_stack_classes_selects_only_informative_systems():
    rng = np.random.default_rng(6)
    classes = rng.choice(3, 400)
    first, second = np.eye(3)[classes] + rng.standard_normal((2, 400, 3))
    outputs = softmax([rng.standard_normal((400, 3)), first, second, -first], axis=2)
    np.testing.assert_allclose(stack_classes(outputs, classes, np.ones(400)).weights, [0, 1, 1, 0], atol=0.2)


def make_equally_good_outputs(seed, targets):
    """Return two systems' noisy views of the (rows, outputs) `targets`. Most of their error is shared."""
    rng = np.random.default_rng(seed)
    return targets + rng.normal(0, 0.8, targets.shape) + rng.normal(0, 0.3, (2, *targets.shape))


def test_stacks_average_systems_that_few_rows_cannot_tell_apart():
    scores, classes = np.linspace(-1.7, 1.7, 30), np.arange(30) % 2
    for seed in range(20):
        outputs = make_equally_good_outputs(seed, scores[:, None]) / 1.7
        probabilities = softmax(make_equally_good_outputs(seed, np.eye(2)[classes]), axis=2)
        for stack in stack_scores(outputs, scores, np.ones(30)), stack_classes(probabilities, classes, np.ones(30)):
            assert stack.weights.min() > 0.15 * stack.weights.sum()


def test_stack_classes_removes_a_bias_towards_the_larger_class():
    rng = np.random.default_rng(0)
    classes = (np.arange(4100) % 4 == 0).astype(int)
    margins = 0.5 * classes + rng.normal(0, 0.5, 4100) - 1
    outputs = softmax(np.outer(margins, [-0.5, 0.5]), axis=1)[None]
    predicted = stack_classes(outputs[:, :100], classes[:100], np.ones(100)).predict(outputs[:, 100:]).argmax(axis=1)
    recalls = [np.mean(predicted[classes[100:] == label] == label) for label in (0, 1)]
    assert recalls == pytest.approx([0.69, 0.69], abs=0.08)
