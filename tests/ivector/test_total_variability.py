import numpy as np
import pytest
from scipy.linalg import block_diag, subspace_angles

from voxmood.ivector.gmm import Gmm, GmmScorer
from voxmood.ivector.statistics import (
    StatisticsCollector,
    compute_half_window_edges,
    rebatch_rows,
    sum_file_statistics,
    sum_window_statistics,
)
from voxmood.ivector.total_variability import (
    IvectorSolver,
    TotalVariability,
    initialise_variability,
    update_variability,
)


def generate_sessions(seed, rank=3, sessions=400, components=8, dimension=6, frames=30.0):
    """Return a random model, sessions sampled from it, and their latent factors."""
    rng = np.random.default_rng(seed)
    shape = (components, dimension)
    model = TotalVariability(rng.normal(size=shape), rng.uniform(0.5, 2, shape), rng.normal(0, 0.4, (*shape, rank)))
    factors, counts = rng.standard_normal((sessions, rank)), rng.uniform(0, 2 * frames, (sessions, components, 1))
    noise = np.sqrt(counts / model.precisions) * rng.standard_normal((sessions, *shape))
    sums = counts * np.einsum("cdr,sr->scd", model.loadings, factors) + noise
    return model, np.concatenate([counts, sums], axis=2).astype(np.float32), factors


def compute_reference_posterior(model, session, ubm_means):
    """Apply Dehak's formula to supervectors, returning the posterior mean and the session's term of the objective."""
    counts = np.repeat(session[:, 0], model.means.shape[1]).astype(float)
    sums = session[:, 1:].ravel() + counts * (ubm_means - model.means).ravel()
    precision = block_diag(*(np.diag(p) if p.ndim == 1 else p for p in model.precisions))
    loadings = model.loadings.reshape(-1, model.rank)
    posterior = np.eye(model.rank) + loadings.T @ precision @ (counts[:, None] * loadings)
    mean = np.linalg.solve(posterior, linear := loadings.T @ precision @ sums)
    return mean, 0.5 * (linear @ mean - np.linalg.slogdet(posterior)[1])


@pytest.mark.parametrize(("rank", "frames"), [(1, 30), (7, 1), (23, 30), (45, 50_000)])
@pytest.mark.parametrize("full_covariance", [False, True])
def test_solver_matches_reference_formula(rank, frames, full_covariance):
    model, sessions, _ = generate_sessions(rank, rank, sessions=12, components=16, frames=frames)
    ubm_means = model.means + 0.3
    if full_covariance:
        factors = np.random.default_rng(0).normal(0, 0.4, (16, 6, 6))
        model = TotalVariability(model.means, factors @ factors.mT + np.eye(6), model.loadings)
    means, objectives = zip(
        *(compute_reference_posterior(model, session, ubm_means) for session in sessions), strict=True
    )
    solver = IvectorSolver(model, ubm_means)
    np.testing.assert_allclose(solver.extract_ivectors(sessions), means, atol=2e-4)
    assert solver.accumulate_statistics(sessions).log_likelihood == pytest.approx(sum(objectives), rel=1e-4)


def train_model(truth, sessions, rank, iterations, min_divergence):
    model, objectives = initialise_variability(truth.means, truth.precisions, [sessions], rank, seed=0), []
    for _ in range(iterations):
        solver = IvectorSolver(model, model.means)
        statistics = solver.accumulate_statistics(sessions[:150]) + solver.accumulate_statistics(sessions[150:])
        objectives.append(statistics.objective)
        model = update_variability(model, statistics, min_divergence)
    return model, objectives


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("min_divergence", [False, True])
def test_update_variability_never_decreases_objective(seed, min_divergence):
    truth, sessions, _ = generate_sessions(seed, frames=2)
    _, objectives = train_model(truth, sessions, 5, 20, min_divergence)
    assert np.diff(objectives).min() > -1e-6
    assert objectives[-1] > objectives[0]


@pytest.mark.parametrize("min_divergence", [False, True])
def test_update_variability_recovers_true_subspace_and_factors(min_divergence):
    truth, sessions, factors = generate_sessions(9)
    model, _ = train_model(truth, sessions, 3, 8, min_divergence)
    assert np.degrees(subspace_angles(model.loadings.reshape(-1, 3), truth.loadings.reshape(-1, 3))).max() < 3
    ivectors = IvectorSolver(model, model.means).extract_ivectors(sessions)
    assert np.var(factors - ivectors @ np.linalg.lstsq(ivectors, factors)[0]) < 0.01
    if min_divergence:
        np.testing.assert_allclose(ivectors.T @ ivectors / len(ivectors), np.eye(3), atol=0.05)


@pytest.mark.parametrize("full_covariance", [False, True])
def test_initialise_variability_approximates_true_span_and_norm(full_covariance):
    truth, sessions, _ = generate_sessions(4, rank=10, sessions=1500, components=16)
    precisions = truth.precisions[:, None] * np.eye(6) if full_covariance else truth.precisions
    initial = initialise_variability(truth.means, precisions, np.array_split(sessions, 7), 10, seed=0)
    actual, expected = (model.loadings.reshape(-1, 10) for model in (initial, truth))
    assert np.degrees(subspace_angles(actual, expected)).max() < 30
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.15)


def test_update_variability_preserves_dominant_factor_without_min_divergence():
    truth, sessions, factors = generate_sessions(5, rank=6)
    sessions[:, :, 1:] += 3 * sessions[:, :, :1] * truth.loadings[:, :, 0] * factors[:, :1, None]
    model, _ = train_model(truth, sessions, 6, 5, min_divergence=False)
    scores, singular_values, _ = np.linalg.svd(
        IvectorSolver(model, model.means).extract_ivectors(sessions), full_matrices=False
    )
    assert singular_values[0] > 2 * singular_values[1]
    assert abs(np.corrcoef(scores[:, 0], factors[:, 0])[0, 1]) > 0.95


def test_update_variability_stays_finite_with_empty_component():
    truth, sessions, _ = generate_sessions(1)
    sessions[:, 0] = 0
    assert np.isfinite(train_model(truth, sessions, 3, 3, True)[0].loadings).all()


def test_collect_statistics_half_windows_sum_to_windows_and_file():
    rng = np.random.default_rng(0)
    gmm, frames = Gmm(np.full(4, 0.25), rng.normal(5, 1, (4, 3)), np.ones((4, 3))), rng.normal(5, 1.5, (2600, 3))
    edges = compute_half_window_edges(len(frames), 1000)
    assert edges.tolist() == [0, 500, 1000, 1500, 2000, 2600]
    half_windows, _ = StatisticsCollector(gmm).collect_statistics(frames.astype(np.float32), edges)

    def compute_reference_statistics(part):
        posteriors = GmmScorer(gmm).compute_posteriors(part.astype(np.float32))[0].astype(float)
        counts = posteriors.sum(axis=1, keepdims=True)
        return np.hstack([counts, posteriors @ part - counts * gmm.means])

    np.testing.assert_allclose(sum_file_statistics(half_windows)[0], compute_reference_statistics(frames), atol=5e-3)
    np.testing.assert_allclose(
        sum_window_statistics(half_windows)[1], compute_reference_statistics(frames[500:1500]), atol=5e-3
    )
    assert len(sum_window_statistics(half_windows)) == 4
    assert compute_half_window_edges(300, 1000).tolist() == [0, 300]


@pytest.mark.parametrize("seed", range(5))
def test_rebatch_rows_preserves_row_order(seed):
    rng = np.random.default_rng(seed)
    batches = list(rebatch_rows(np.split(np.arange(200), np.sort(rng.integers(0, 200, 15))), 17))
    assert np.concatenate(batches).tolist() == list(range(200))
    assert {len(batch) for batch in batches[:-1]} == {17}
