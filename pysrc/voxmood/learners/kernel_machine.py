"""The base class of ridge, the SVM and the RVM: a kernel, standardised scores and one-vs-one classification.

Kernels are scaled so that k(x, x) is about 1, which makes `C` and `alpha` independent of the input dimension.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from voxmood.errors import UserError
from voxmood.learners.learner import ABSENT_CLASS, Learner, Parameters, Positive
from voxmood.learners.training_vectors import ProjectionOptions, TrainingInputs, select_dtype
from voxmood.numerics import compute_balanced_weights, couple_pairwise_margins

MAX_EXACT_ROWS_PER_LANDMARK = 3  # up to this ratio, the full Gram matrix is used

KernelName = Literal["linear", "rbf", "intersection"]
Solution = tuple[np.ndarray, float]  # one machine's weights and bias
Solutions = tuple[np.ndarray, np.ndarray]  # (inputs, machines) weights and (machines,) biases


@dataclass(frozen=True)
class Kernel:
    """x.y / s (linear), exp(-|x - y|^2 / 2s) (RBF) or sum(min(x, y)) / s (intersection), where s is `scale`."""

    name: KernelName
    scale: float

    def __call__(self, left: np.ndarray, right: np.ndarray, right_squares: np.ndarray | None = None) -> np.ndarray:
        """Return the (left rows, right rows) Gram matrix. `right_squares` caches the squared norms of `right`."""
        if self.name == "intersection":
            return np.stack([np.minimum(row, right).sum(axis=1) for row in left]) / self.scale
        gram = left @ right.T
        if self.name == "rbf":
            gram -= 0.5 * np.vecdot(left, left)[:, None]
            gram -= 0.5 * (np.vecdot(right, right) if right_squares is None else right_squares)
        gram /= self.scale
        return np.exp(gram, out=gram) if self.name == "rbf" else gram


class KernelMachine(Learner, frozen=True, kw_only=True):
    """A *machine* is one decision function: a weighted sum of kernels centred on support vectors, plus a bias."""

    kernel: KernelName = "linear"
    sigma: Positive | None = None  # the RBF kernel's width; the default is the inputs' RMS norm
    breadth: Positive = 1.0  # a factor on that width
    landmarks: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 2000  # of a large set's Nyström approximation

    is_linear_exact: ClassVar[bool] = False  # whether `solve_linear` is exact, and so is used for small sets too

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel == "intersection" and (self.pca or self.standardise):
            raise UserError("the intersection kernel needs raw histograms. Set standardise: false and remove pca.")

    @property
    def projection_options(self) -> ProjectionOptions:
        return super().projection_options._replace(centre=self.kernel != "intersection")

    def fit_scores(self, inputs: TrainingInputs, scores: np.ndarray, limits: tuple[float, float]) -> Parameters:
        mean, standard_deviation = scores.mean(), scores.std()
        parameters = self.fit_machines(inputs, (scores[None] - mean) / standard_deviation, None)
        return parameters | {"offset": np.array(mean), "span": np.array(standard_deviation)}

    def predict_scores(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        return parameters["offset"] + parameters["span"] * self.compute_margins(parameters, inputs)

    def fit_classes(self, inputs: TrainingInputs, classes: np.ndarray, num_classes: int) -> Parameters:
        """Fit one-vs-one machines. In one-vs-rest, the distant classes would outweigh a class's nearest neighbour."""
        is_present, (first, second) = np.isin(range(num_classes), classes), np.triu_indices(num_classes, 1)
        is_fitted = is_present[first] & is_present[second]
        is_first, is_second = classes == first[is_fitted, None], classes == second[is_fitted, None]
        signs = np.where(is_first, 1, np.where(is_second, -1, np.nan))
        parameters = self.fit_machines(inputs, signs, classes)
        weights = np.zeros((len(parameters["weights"]), len(first)))
        bias = ABSENT_CLASS * (1.0 * is_present[second] - is_present[first])
        weights[:, is_fitted], bias[is_fitted] = parameters["weights"], parameters["bias"]
        return parameters | {"weights": weights, "bias": bias}

    def predict_classes(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        return couple_pairwise_margins(self.compute_margins(parameters, inputs))

    def vectors_kept(self, parameters: Parameters) -> int:
        return len(parameters.get("support", ()))

    def solve_gram(self, gram: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, is_score: bool) -> Solution:
        """Fit one machine on the (rows, rows) matrix `gram`. `targets` are standardised scores, or +1 and -1."""
        raise NotImplementedError

    def solve_linear(
        self, inputs: TrainingInputs, scale: float, targets: np.ndarray, classes: np.ndarray, is_score: bool
    ) -> Solutions:
        """Fit primal weights for the kernel x.y / `scale` in O(rows) time. This default uses only the landmark rows."""
        rows = _select_landmarks(classes, self.landmarks)
        values = inputs.values[rows].astype(float)
        weights, bias = self._solve_machines(values @ values.T / scale, targets[:, rows], classes[rows], is_score)
        return values.T @ weights / scale, bias

    def _fit_kernel(self, values: np.ndarray) -> Kernel:
        norms = np.abs(values).sum(axis=1) if self.kernel == "intersection" else np.vecdot(values, values)
        scale = float(norms.mean()) or 1.0
        if self.kernel == "rbf":
            scale = (self.sigma**2 if self.sigma else scale) * self.breadth**2
        return Kernel(self.kernel, scale)

    def fit_machines(self, inputs: TrainingInputs, targets: np.ndarray, classes: np.ndarray | None) -> Parameters:
        """Fit (machines, vectors) `targets`, where NaN excludes a vector. `classes` is None for regression."""
        values, kernel, is_score = inputs.values, self._fit_kernel(inputs.values), classes is None
        classes = np.zeros(len(values), int) if classes is None else classes
        is_exact = len(values) <= MAX_EXACT_ROWS_PER_LANDMARK * self.landmarks
        if self.kernel == "linear" and (self.is_linear_exact or not is_exact):
            weights, bias = self.solve_linear(inputs, kernel.scale, targets, classes, is_score)
            return {"weights": weights, "bias": bias}
        if is_exact:
            support = values.astype(float, copy=False)
            gram = inputs.get_cached(kernel, lambda: kernel(support, support))
            weights, bias = self._solve_machines(gram, targets, classes, is_score)
        else:
            support = values[_select_landmarks(classes, self.landmarks)].astype(float)
            key = kernel, self.landmarks, classes.tobytes()
            basis, features = inputs.get_cached(key, lambda: _compute_nystrom(kernel, support, values))
            weights, bias = self.solve_linear(features, 1.0, targets, classes, is_score)
            weights = basis @ weights
        if self.kernel == "linear":  # primal weights need no support vectors
            return {"weights": support.T @ weights / kernel.scale, "bias": bias}
        support, weights = support[weights.any(axis=1)], weights[weights.any(axis=1)]
        parameters = {"support": support, "squares": np.vecdot(support, support), "scale": np.array(kernel.scale)}
        return parameters | {"weights": weights, "bias": bias}

    def _solve_machines(self, gram: np.ndarray, targets: np.ndarray, classes: np.ndarray, is_score: bool) -> Solutions:
        weights, bias = np.zeros((len(gram), len(targets))), np.zeros(len(targets))
        for index, machine_targets in enumerate(targets):
            rows = np.flatnonzero(~np.isnan(machine_targets))
            block = gram if len(rows) == len(gram) else gram[np.ix_(rows, rows)]
            sample_weight = compute_balanced_weights(classes[rows])
            weights[rows, index], bias[index] = self.solve_gram(block, machine_targets[rows], sample_weight, is_score)
        return weights, bias

    def compute_margins(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        """Return the (vectors, machines) values of the decision functions."""
        if self.kernel != "linear":
            kernel = Kernel(self.kernel, float(parameters["scale"]))
            inputs = kernel(inputs, parameters["support"], parameters["squares"])
        return inputs @ parameters["weights"] + parameters["bias"]


def _select_landmarks(classes: np.ndarray, count: int) -> np.ndarray:
    """Return about `count` row indices, evenly spaced within each class. A small class contributes all its rows."""
    class_rows = [np.flatnonzero(classes == label) for label in np.unique(classes)]
    indices = [rows[np.linspace(0, len(rows) - 1, max(1, count // len(class_rows))).astype(int)] for rows in class_rows]
    return np.unique(np.concatenate(indices))


def _compute_nystrom(kernel: Kernel, landmarks: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, TrainingInputs]:
    """Return the (landmarks, rank) basis and the Nyström features of `values` (Williams and Seeger 2001)."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel(landmarks, landmarks))
    is_retained = eigenvalues > 1e-7 * eigenvalues.max()
    basis = eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])
    features = np.empty((len(values), basis.shape[1]), select_dtype(len(values) * basis.shape[1]))
    for start in range(0, len(values), 2048):
        features[start : start + 2048] = kernel(values[start : start + 2048].astype(float), landmarks) @ basis
    return basis, TrainingInputs(features)
