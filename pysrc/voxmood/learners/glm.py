import numpy as np

from voxmood.errors import UserError
from voxmood.learners.learner import ABSENT_CLASS, Learner, Parameters, Positive
from voxmood.learners.training_vectors import TrainingInputs
from voxmood.numerics import compute_balanced_weights, compute_sigmoid, softmax


class Glm(Learner, frozen=True, tag="glm"):
    """A generalised linear model with a logit link: least squares for scores, logistic regression for classes."""

    C: Positive = 1.0  # inverse regularisation strength, for classes
    kernel: str = "linear"  # declared so that any other value is rejected, not ignored

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel != "linear":
            raise UserError(f"kernel is '{self.kernel}', but glm is linear. Remove kernel, or use svm, rvm or ridge.")

    def fit_scores(self, inputs: TrainingInputs, scores: np.ndarray, limits: tuple[float, float]) -> Parameters:
        low, span = limits[0], limits[1] - limits[0]
        weights, bias = _fit_logistic_curve(inputs.values, (scores - low) / span)
        return {"weights": weights[:, None], "bias": np.array([bias]), "offset": np.array(low), "span": np.array(span)}

    def predict_scores(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        logits = inputs @ parameters["weights"] + parameters["bias"]
        return parameters["offset"] + parameters["span"] * compute_sigmoid(logits)

    def fit_classes(self, inputs: TrainingInputs, classes: np.ndarray, num_classes: int) -> Parameters:
        from sklearn.linear_model import LogisticRegression

        is_present = np.isin(range(num_classes), classes)
        weights, bias = np.zeros((inputs.values.shape[1], num_classes)), np.where(is_present, 0, ABSENT_CLASS)
        model = LogisticRegression(alpha=1 / self.C, max_iter=2000)
        model.fit(inputs.values, classes, compute_balanced_weights(classes))
        factors = np.array([-0.5, 0.5]) if is_present.sum() == 2 else 1.0  # a binary model has one row of weights
        weights[:, is_present], bias[is_present] = model.coef_.T * factors, model.intercept_ * factors
        return {"weights": weights, "bias": bias}

    def predict_classes(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        return softmax(inputs @ parameters["weights"] + parameters["bias"])


def _fit_logistic_curve(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the least-squares weights and bias for `targets` in [0, 1], by Gauss-Newton with step halving."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    target_mean = np.clip(targets.mean(), 1e-3, 1 - 1e-3)
    coefficients = np.append(np.zeros(inputs.shape[1]), np.log(target_mean / (1 - target_mean)))

    def compute_loss(candidate: np.ndarray) -> float:
        return float(np.square(targets - compute_sigmoid(design @ candidate)).sum())

    loss = compute_loss(coefficients)
    for _ in range(100):
        means = compute_sigmoid(design @ coefficients)
        step = np.linalg.lstsq(design * (means * (1 - means))[:, None], targets - means)[0]
        while (new_loss := compute_loss(coefficients + step)) > loss and np.abs(step).max() > 1e-12:
            step /= 2
        coefficients, improvement, loss = coefficients + step, loss - new_loss, new_loss
        if improvement <= 1e-12 * loss + 1e-14:
            break
    return coefficients[:-1], float(coefficients[-1])
