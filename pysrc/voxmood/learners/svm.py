import warnings
from typing import ClassVar

import numpy as np

from voxmood.learners.kernel_machine import KernelMachine, Solution, Solutions
from voxmood.learners.learner import NonNegative, Positive
from voxmood.learners.training_vectors import TrainingInputs
from voxmood.numerics import compute_balanced_weights


class Svm(KernelMachine, frozen=True, tag="svm"):
    """A support vector machine: SVR for scores, SVC for classes."""

    C: Positive = 1.0  # inverse regularisation strength
    epsilon: NonNegative = 0.1  # half-width of SVR's insensitive zone, in standard deviations of the score

    aliases: ClassVar[tuple[str, ...]] = ("svr",)

    def solve_gram(self, gram: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, is_score: bool) -> Solution:
        from sklearn.svm import SVC, SVR

        if is_score:
            model = SVR(C=self.C, epsilon=self.epsilon, kernel="precomputed").fit(gram, targets)
        else:
            model = SVC(C=self.C, kernel="precomputed").fit(gram, targets, sample_weight)
        weights = np.zeros(len(gram))
        weights[model.support_] = model.dual_coef_[0]
        return weights, model.intercept_[0]

    def solve_linear(
        self, inputs: TrainingInputs, scale: float, targets: np.ndarray, classes: np.ndarray, is_score: bool
    ) -> Solutions:
        """Fit with liblinear. It also penalises the bias, which is negligible for large sets."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC, LinearSVR

        options, models = {"C": self.C, "tol": 0.01, "max_iter": 200, "random_state": 0}, []
        for machine_targets in targets:
            rows = np.flatnonzero(~np.isnan(machine_targets))
            model = LinearSVR(epsilon=self.epsilon, **options) if is_score else LinearSVC(loss="hinge", **options)
            sample_weight = compute_balanced_weights(classes[rows])
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                models.append(model.fit(inputs.values[rows] / scale**0.5, machine_targets[rows], sample_weight))
        weights = np.column_stack([model.coef_.ravel() for model in models]) / scale**0.5
        return weights, np.ravel([model.intercept_ for model in models])
