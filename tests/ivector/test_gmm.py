import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from voxmood.ivector.gmm import Gmm, GmmScorer, initialise_gmm, update_gmm


def generate_mixture(seed, components=6, dimension=5, frames=20_000, offset=0.0):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(components, 30))
    gmm = Gmm(weights, rng.normal(offset, 4, (components, dimension)), rng.uniform(0.7, 3, (components, dimension)))
    assignments = rng.choice(components, frames, p=weights)
    samples = gmm.means[assignments] + rng.standard_normal((frames, dimension)) / np.sqrt(gmm.precisions[assignments])
    return gmm, samples.astype(np.float32)


def compute_log_joint(gmm, frames):
    covariances = [np.linalg.inv(np.diag(p) if p.ndim == 1 else p) for p in gmm.precisions]
    densities = [multivariate_normal(m, c).logpdf(frames) for m, c in zip(gmm.means, covariances, strict=True)]
    return np.array(densities) + np.log(gmm.weights)[:, None]


@pytest.mark.parametrize("full_covariance", [False, True])
def test_compute_posteriors_matches_scipy_far_from_origin(full_covariance):
    gmm, frames = generate_mixture(0, frames=500, offset=300)
    if full_covariance:
        factors = np.random.default_rng(1).normal(0, 0.4, (6, 5, 5))
        gmm = Gmm(gmm.weights, gmm.means, factors @ factors.mT + 0.1 * np.eye(5))
    posteriors, _, log_likelihood = GmmScorer(gmm).compute_posteriors(frames)
    np.testing.assert_allclose(posteriors, softmax(compute_log_joint(gmm, frames), axis=0), atol=1e-3)
    assert log_likelihood.sum() == pytest.approx(logsumexp(compute_log_joint(gmm, frames), axis=0).sum(), rel=1e-5)


def test_compute_posteriors_prunes_and_renormalises():
    gmm, frames = generate_mixture(2, frames=300)
    gmm = Gmm(gmm.weights, gmm.means, gmm.precisions / 40)
    scores = compute_log_joint(gmm, frames)
    scores[scores < np.sort(scores, axis=0)[-3]] = -np.inf
    expected = softmax(scores, axis=0)
    expected[expected < 0.1] = 0
    np.testing.assert_allclose(
        GmmScorer(gmm, 3, 0.1).compute_posteriors(frames)[0], expected / expected.sum(axis=0), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_update_gmm_matches_scikit_learn():
    truth, frames = generate_mixture(3)
    initial = Gmm(truth.weights, truth.means + 0.7, truth.precisions / 3)
    initial_parameters = {
        "weights_init": initial.weights,
        "means_init": initial.means,
        "precisions_init": initial.precisions,
    }
    expected = GaussianMixture(6, covariance_type="diag", max_iter=1, reg_covar=0, **initial_parameters).fit(
        frames.astype(float)
    )
    scorer = GmmScorer(initial)
    actual = update_gmm(
        initial, scorer.accumulate_statistics(frames[:7001]) + scorer.accumulate_statistics(frames[7001:])
    )
    np.testing.assert_allclose(actual.weights, expected.weights_, rtol=1e-4)
    np.testing.assert_allclose(actual.means, expected.means_, atol=1e-4)
    np.testing.assert_allclose(actual.precisions, expected.precisions_, rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_update_gmm_never_decreases_likelihood(seed):
    _, frames = generate_mixture(seed, frames=4000)
    gmm, objectives = Gmm(np.full(9, 1 / 9), frames[:9].astype(float), np.full((9, 5), 0.1)), []
    for _ in range(25):
        statistics = GmmScorer(gmm).accumulate_statistics(frames)
        objectives.append(statistics.objective)
        gmm = update_gmm(gmm, statistics)
    assert np.diff(objectives).min() > -1e-5
    assert objectives[-1] > objectives[0] + 1


@pytest.mark.parametrize("components", [1, 4, 7, 10])
def test_initialise_gmm_and_em_recover_true_mixture(components):
    truth, frames = generate_mixture(components, components, frames=40_000)
    gmm = initialise_gmm([frames], components, seed=0)
    for _ in range(10):
        gmm = update_gmm(gmm, GmmScorer(gmm).accumulate_statistics(frames))
    _, order = linear_sum_assignment(np.linalg.norm(truth.means[:, None] - gmm.means, axis=2))
    np.testing.assert_allclose(gmm.means[order], truth.means, atol=0.08)
    np.testing.assert_allclose(gmm.precisions[order], truth.precisions, rtol=0.1)
    np.testing.assert_allclose(gmm.weights[order], truth.weights, atol=0.015)


def test_update_gmm_stays_finite_with_empty_component_and_constant_dimension():
    gmm, frames = generate_mixture(5, frames=2000)
    frames[:, 2] = 7
    gmm.means[0] = 500
    for _ in range(4):
        gmm = update_gmm(gmm, statistics := GmmScorer(gmm).accumulate_statistics(frames))
    assert all(np.isfinite(values).all() for values in (gmm.weights, gmm.means, gmm.precisions, statistics.objective))
    assert gmm.weights[0] < 1e-9
