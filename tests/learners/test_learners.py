import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR

from voxmood import learners
from voxmood.learners import LEARNERS, Glm, Rvm, Svm, kernel_machine, predictor
from voxmood.learners.training_vectors import BlockLayout, TrainingVectors, compute_feature_weights
from voxmood.numerics import couple_pairwise_margins
from voxmood.storage import serialization


def fit_regressor(vectors, scores, limits, learner, feature_weights=None):
    return predictor.fit_regressor(learner, TrainingVectors(vectors, feature_weights), scores, limits)


def fit_classifier(vectors, classes, class_count, learner):
    return predictor.fit_classifier(learner, TrainingVectors(vectors), classes, class_count)


def make_regression_data(seed=0, row_count=90, dimension=5):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(3, [1, 2, 3, 0.5, 1][:dimension], (row_count, dimension))
    signal = scale(vectors) @ rng.normal(0, 0.5, dimension)
    return vectors, np.clip(63 / (1 + np.exp(0.8 - signal)) + rng.normal(0, 3, row_count), 0, 63)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:The Logit link")
def test_glm_with_pca_matches_statsmodels(seed):
    vectors, scores = make_regression_data(seed)
    design = sm.add_constant(PCA(3).fit_transform(vectors))
    reference = sm.GLM(scores / 63, design, sm.families.Gaussian(sm.families.links.Logit(), check_link=False)).fit(
        tol=1e-13
    )
    fitted = fit_regressor(vectors, scores, (0, 63), Glm(pca=3))
    np.testing.assert_allclose(fitted.predict(vectors)[:, 0], 63 * reference.predict(design), atol=1e-3)


def test_svr_matches_scikit_learn_with_gamma_from_sigma():
    vectors, scores = make_regression_data()
    reference = SVR(gamma=1 / (2 * 1.5**2), C=2, epsilon=0.05).fit(scale(vectors), scale(scores))
    fitted = fit_regressor(vectors, scores, (0, 63), Svm(kernel="rbf", sigma=1.5, C=2, epsilon=0.05))
    expected = reference.predict(scale(vectors)) * scores.std() + scores.mean()
    np.testing.assert_allclose(fitted.predict(vectors)[:, 0], expected, atol=0.05)


def test_svm_matches_scikit_learn_on_imbalanced_classes():
    vectors, scores = make_regression_data()
    classes = (scores > np.percentile(scores, 75)).astype(int)
    reference = SVC(gamma=1 / 8, C=3, class_weight="balanced").fit(scale(vectors), classes)
    predictions = fit_classifier(vectors, classes, 2, Svm(kernel="rbf", sigma=2, C=3)).predict(vectors)
    np.testing.assert_allclose(
        np.log(predictions[:, 1] / predictions[:, 0]) / 2, reference.decision_function(scale(vectors)), atol=0.01
    )


@pytest.mark.parametrize("row_count", [4, 90])
def test_linear_ridge_matches_scikit_learn_and_stores_no_training_vector(row_count):
    vectors, scores = make_regression_data(row_count=row_count)
    fitted = fit_regressor(vectors, scores, (0, 63), learners.Ridge(alpha=2))
    expected = Ridge(2 * 5).fit(scale(vectors), scores).predict(scale(vectors))
    np.testing.assert_allclose(fitted.predict(vectors)[:, 0], expected, atol=1e-8)
    sizes = {name: array.size for name, array in fitted.parameters.items()}
    assert sizes == {"weights": 5, "bias": 1, "offset": 1, "span": 1}


def test_rvm_fits_sinc_with_few_relevance_vectors():
    x = np.linspace(-8, 8, 100)[:, None]
    expected = np.sinc(x[:, 0] / np.pi)
    noisy = expected + np.random.default_rng(0).normal(0, 0.05, 100)
    rvm = fit_regressor(x, noisy, (-1, 2), Rvm(kernel="rbf", sigma=0.4))
    assert np.abs(rvm.predict(x)[:, 0] - expected).max() < 0.08
    assert 0 < rvm.learner.vectors_kept(rvm.parameters) < 15


def test_intersection_kernel_matches_its_definition():
    histograms = np.random.default_rng(0).dirichlet(np.ones(12), 50)
    scores = np.minimum(histograms[:, 0], 0.1)
    gram = np.minimum(histograms[:, None], histograms).sum(axis=2)
    expected = SVR(kernel="precomputed").fit(gram, scale(scores)).predict(gram) * scores.std() + scores.mean()
    fitted = fit_regressor(histograms, scores, (0, 1), Svm(kernel="intersection", standardise=False))
    np.testing.assert_allclose(fitted.predict(histograms)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("name", LEARNERS)
def test_fit_classifier_recovers_synthetic_classes_after_serialization(name, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_machine, "MAX_EXACT_ROWS_PER_LANDMARK", 0)
    learner = LEARNERS[name](**{"landmarks": 60} if issubclass(LEARNERS[name], kernel_machine.KernelMachine) else {})
    rng = np.random.default_rng(1)
    classes = rng.choice([0, 1, 3], 200, p=[0.7, 0.2, 0.1])
    vectors = np.column_stack([5 * np.eye(4)[classes] + rng.standard_normal((200, 4)), np.full(200, 0.1)])
    vectors[0, 2] = np.nan
    serialization.save_object(tmp_path / "model", fit_classifier(vectors[:120], classes[:120], 4, learner))
    predictions = serialization.load_object(predictor.Predictor, tmp_path / "model").predict(vectors[120:])
    assert np.mean(predictions.argmax(axis=1) == classes[120:]) > 0.9
    assert predictions[:, 2].max() < 1e-9
    np.testing.assert_allclose(predictions.sum(axis=1), 1)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("row_count", [1, 6])
def test_fit_regressor_predicts_the_mean_for_constant_inputs(name, row_count):
    scores = np.linspace(4, 6, row_count)
    fitted = fit_regressor(np.ones((row_count, 3)), scores, (0, 10), LEARNERS[name](pca=2))
    assert fitted.predict(np.full((1, 3), 9.0))[0, 0] == pytest.approx(scores.mean(), abs=0.3)


def test_svm_matches_scikit_learn_one_vs_one():
    vectors, scores = make_regression_data()
    classes = np.argsort(np.argsort(scores)) // 30
    reference = SVC(gamma=1 / 32, C=3, decision_function_shape="ovo").fit(scale(vectors), classes)
    fitted = fit_classifier(vectors, classes, 3, Svm(kernel="rbf", sigma=2, breadth=2, C=3))
    np.testing.assert_allclose(
        fitted.predict(vectors), couple_pairwise_margins(reference.decision_function(scale(vectors))), atol=0.01
    )


@pytest.mark.parametrize("class_count", [2, 3, 7])
def test_couple_pairs_recovers_probabilities_from_consistent_margins(class_count):
    expected = np.random.default_rng(class_count).dirichlet(np.ones(class_count), 20)
    first, second = np.triu_indices(class_count, 1)
    np.testing.assert_allclose(couple_pairwise_margins(np.log(expected[:, first] / expected[:, second]) / 2), expected)


def test_fit_regressor_is_unchanged_by_cached_training_vectors():
    vectors, scores = make_regression_data()
    shared_vectors = TrainingVectors(vectors)
    for overrides in [{}, {"alpha": 0.1}, {"breadth": 2}, {"pca": 2}, {"clip": 1}, {"kernel": "linear"}, {}]:
        options = learners.Ridge(**{"kernel": "rbf"} | overrides)
        predictions = predictor.fit_regressor(options, shared_vectors, scores, (0, 63)).predict(vectors)
        np.testing.assert_array_equal(predictions, fit_regressor(vectors, scores, (0, 63), options).predict(vectors))


def test_feature_weights_balance_blocks_and_clip_limits_outliers():
    rng = np.random.default_rng(0)
    vectors, options = rng.standard_normal((200, 1003)), learners.Ridge(alpha=0.1, clip=4)
    scores = vectors[:, :3].sum(axis=1)
    unweighted, weighted = (
        fit_regressor(vectors[:100], scores[:100], (-9, 9), options, feature_weights=feature_weights)
        for feature_weights in (None, compute_feature_weights([BlockLayout(3), BlockLayout(1000)], "all"))
    )
    errors = [np.std(learner.predict(vectors[100:])[:, 0] - scores[100:]) for learner in (unweighted, weighted)]
    assert errors[1] < 0.2 * errors[0]
    assert weighted.predict(1e6 * np.eye(1, 1003))[0, 0] == pytest.approx(4, abs=1)


def test_compute_feature_weights_keeps_selected_layers_and_non_encoder_blocks():
    layers = [BlockLayout(2, depth) for depth in np.linspace(0, 1, 7)]
    assert np.flatnonzero(compute_feature_weights([*layers, BlockLayout(1)], "middle")).tolist() == [
        4,
        5,
        6,
        7,
        8,
        9,
        14,
    ]
    assert np.flatnonzero(compute_feature_weights(layers, "upper")).tolist() == list(range(8, 14))
    assert compute_feature_weights([BlockLayout(1, 0), BlockLayout(1, 1)], "middle").all()


@pytest.mark.parametrize("min_value", [0, -5])
def test_solve_gram_satisfies_ridge_equations_with_indefinite_kernel(min_value):
    rng = np.random.default_rng(0)
    values, targets, weights = rng.uniform(min_value, 1, 30), rng.normal(size=30), rng.uniform(0.5, 2, 30)
    gram = np.minimum.outer(values, values)
    dual_weights, bias = learners.Ridge(alpha=0.1).solve_gram(gram, targets, weights, is_score=True)
    np.testing.assert_allclose(
        np.minimum.outer(values, values) @ dual_weights + bias + 0.1 * dual_weights / weights, targets
    )
    assert dual_weights.sum() == pytest.approx(0, abs=1e-9)
    np.testing.assert_array_equal(gram, np.minimum.outer(values, values))


@pytest.mark.parametrize("learner", [LEARNERS["ridge"], LEARNERS["svm"]])
def test_nystrom_approximation_matches_exact_kernel(learner):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(900, 2))
    scores = np.sin(2 * vectors[:, 0]) + rng.normal(0, 0.3, 900)
    exact, approximate = (
        fit_regressor(vectors, scores, (-3, 3), learner(kernel="rbf", landmarks=n)) for n in (300, 40)
    )
    assert len(approximate.parameters["support"]) <= 40
    assert np.std(approximate.predict(vectors) - exact.predict(vectors)) < 0.03


@pytest.mark.parametrize("shape", [(60, 200), (200, 60)])
def test_ridge_in_float32_matches_float64(shape, monkeypatch):
    rng = np.random.default_rng(0)
    vectors, classes = rng.normal(5, 1, shape), rng.integers(3, size=shape[0])
    float64_predictions = fit_classifier(vectors, classes, 3, LEARNERS["ridge"](alpha=0.1)).predict(vectors)
    monkeypatch.setattr("voxmood.learners.training_vectors.MAX_FLOAT64_ELEMENTS", 0)
    np.testing.assert_allclose(
        fit_classifier(vectors, classes, 3, LEARNERS["ridge"](alpha=0.1)).predict(vectors),
        float64_predictions,
        atol=1e-4,
    )
