"""Ridge regression, with dual, primal and conjugate-gradient solvers."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from voxmood.errors import UserError
from voxmood.learners.kernel_machine import KernelMachine, Solution, Solutions
from voxmood.learners.learner import NonNegative, Positive
from voxmood.learners.privacy import MAX_CLASS_FRACTION, RatingProjector
from voxmood.learners.training_vectors import TrainingInputs, split_rows
from voxmood.numerics import compute_balanced_weights

MAX_DIRECT_EQUATIONS = 2000  # larger systems are solved by conjugate gradients
MAX_FLOAT32_CONDITION_NUMBER = 2e5
CG_TOLERANCE, MAX_CG_ITERATIONS = 1e-4, 300  # the tolerance is a relative residual, near the limit of float32
PRECONDITIONER_RANK = 128


class Ridge(KernelMachine, frozen=True, tag="ridge"):
    """Least squares with an L2 penalty on the weights, and none on the bias.

    A linear ridge can also have an invariance penalty, with weight `steadiness`. With x a vector, u its sample weight,
    s the mean of |x|^2 and d an augmented vector minus its original, it minimises

        sum u (target - w.x - bias)^2  +  alpha s |w|^2  +  steadiness (sum u) mean (w.d)^2
    """

    alpha: Positive = 1.0
    steadiness: NonNegative = 0.0  # at 1, a change of output under augmentation costs as much as an equal error
    # The largest fraction of the ratings' dimensions that the weights may depend on; 0 disables `learners.privacy`.
    private_rank: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0

    is_linear_exact: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.private_rank and self.kernel != "linear":
            raise UserError(
                f"the {self.kernel} kernel stores training vectors. Make it linear, or remove private_rank."
            )

    def scale_steadiness(self, factor: float) -> Ridge:
        return replace(self, steadiness=self.steadiness * factor)

    def project_targets(self, inputs: TrainingInputs, scale: float, targets: np.ndarray, is_score: bool) -> np.ndarray:
        """Return the (machines, vectors) `targets` within the bound `private_rank`. NaN excludes a vector."""
        if not self.private_rank:
            return targets
        deltas = inputs.augmentation_deltas if self.steadiness else inputs.augmentation_deltas[:0]
        max_fraction = self.private_rank if is_score else min(self.private_rank, MAX_CLASS_FRACTION)
        projector, projected = RatingProjector(deltas, self.alpha * scale, max_fraction), targets.astype(float)
        for ratings in projected:
            rows = np.flatnonzero(~np.isnan(ratings))
            values = inputs.values if len(rows) == len(ratings) else inputs.values[rows]
            delta_weight = self.steadiness * len(rows) / max(len(deltas), 1)
            is_first = (ratings[rows] > 0).astype(int)
            ratings[rows] = projector.project_ratings(values, ratings[rows], inputs.speakers[rows], delta_weight)
            if not is_score:  # the projection shrinks towards the mean, which is nearer to the larger class
                ratings -= np.average(ratings[rows], weights=compute_balanced_weights(is_first))
        return projected

    def solve_gram(self, gram: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, is_score: bool) -> Solution:
        return _solve_with_bias(gram, targets, self.alpha / sample_weight, np.ones(len(gram)))

    def solve_linear(
        self, inputs: TrainingInputs, scale: float, targets: np.ndarray, classes: np.ndarray, is_score: bool
    ) -> Solutions:
        """Solve the smaller of the dual and primal systems. Each d is an extra row, with target 0 and no bias."""
        deltas = inputs.augmentation_deltas if self.steadiness else inputs.augmentation_deltas[:0]
        row_count, dimension = inputs.values.shape
        is_large = min((~np.isnan(targets)).sum(axis=1).max() + len(deltas), dimension) > MAX_DIRECT_EQUATIONS
        solve_directly, solutions = _solve_dual if row_count + len(deltas) <= dimension else _solve_primal, []
        for machine_targets in self.project_targets(inputs, scale, targets, is_score):
            rows = np.flatnonzero(~np.isnan(machine_targets))
            weights = compute_balanced_weights(classes[rows])
            delta_weight = self.steadiness * len(rows) / max(len(deltas), 1)
            problem = _Problem(rows, machine_targets[rows], weights, classes, self.alpha * scale, deltas, delta_weight)
            solution = _solve_conjugate_gradients(inputs, problem) if is_large else None
            solutions.append(solution or solve_directly(inputs, problem))
        return np.column_stack([weights for weights, _ in solutions]), np.array([bias for _, bias in solutions])


class _Problem(NamedTuple):
    rows: np.ndarray  # indices into the inputs. They cover whole classes, and each class has one sample weight
    targets: np.ndarray  # of `rows`
    sample_weight: np.ndarray  # of `rows`
    classes: np.ndarray  # of all the inputs
    penalty: float
    deltas: np.ndarray  # (augmentations, dimensions)
    delta_weight: float


def _solve_dual(inputs: TrainingInputs, problem: _Problem) -> Solution:
    def compute_gram() -> tuple[np.ndarray, np.ndarray]:
        design = np.vstack([inputs.values, problem.deltas])
        return design, design @ design.T

    design, gram = inputs.get_cached(("dual", len(problem.deltas)), compute_gram)
    rows, zeros = np.append(problem.rows, np.arange(len(inputs.values), len(design))), np.zeros(len(problem.deltas))
    dual_weights, bias = _solve_with_bias(
        gram if len(rows) == len(design) else gram[np.ix_(rows, rows)],
        np.append(problem.targets, zeros),
        problem.penalty / np.append(problem.sample_weight, zeros + problem.delta_weight),
        np.append(np.ones(len(problem.rows)), zeros),
    )
    return (np.bincount(rows, dual_weights, len(design)).astype(design.dtype) @ design).astype(float), bias


def _solve_primal(inputs: TrainingInputs, problem: _Problem) -> Solution:
    """Solve the normal equations. Each class's scatter matrix is computed once for all class pairs and penalties."""
    values, classes, deltas = inputs.values, problem.classes, problem.deltas

    def compute_scatter(rows: np.ndarray) -> Any:
        return sum((block := values[indices]).T @ block for indices in np.array_split(rows, 1 + len(rows) // 8192))

    delta_scatter, class_scatters = inputs.get_cached(
        ("primal", len(deltas), classes.tobytes()),
        lambda: (deltas.T @ deltas, {k: compute_scatter(np.flatnonzero(classes == k)) for k in np.unique(classes)}),
    )
    target_mean, input_mean, right_hand_side = _compute_moments(values, problem)
    matrix = np.outer(input_mean * -float(problem.sample_weight.sum()), input_mean)
    matrix += problem.delta_weight * delta_scatter
    for label, weight in dict(zip(classes[problem.rows].tolist(), problem.sample_weight.tolist(), strict=True)).items():
        matrix += weight * class_scatters[label]
    weights = _solve_penalised(matrix, np.full(len(matrix), problem.penalty), right_hand_side)
    return weights, target_mean - input_mean @ weights


def _solve_conjugate_gradients(inputs: TrainingInputs, problem: _Problem) -> Solution | None:
    """Solve the normal equations matrix-free. Return None if the penalty is too small for convergence."""
    from scipy.sparse.linalg import LinearOperator, cg

    values, deltas, sample_weight = inputs.values, problem.deltas, problem.sample_weight.astype(np.float32)
    target_mean, input_mean, right_hand_side = _compute_moments(values, problem)

    def apply_matrix(x: np.ndarray) -> np.ndarray:
        product = np.multiply.outer(x @ input_mean * -float(problem.sample_weight.sum()), input_mean)
        product += np.float32(problem.delta_weight) * (x @ deltas.T) @ deltas
        for rows in split_rows(values[: len(sample_weight)], 1 << 18 if x.ndim == 1 else 1 << 22):
            block = values[rows if len(sample_weight) == len(values) else problem.rows[rows]]
            product += (x @ block.T * sample_weight[rows]) @ block  # the second read of `block` hits the CPU cache
        return product

    def build_preconditioner() -> _NystromPreconditioner:
        probes = values[problem.rows[np.linspace(0, len(problem.rows) - 1, PRECONDITIONER_RANK).astype(int)]]
        return _NystromPreconditioner(probes, apply_matrix(probes))

    key = "preconditioner", problem.rows.tobytes(), sample_weight.tobytes(), problem.delta_weight
    preconditioner, shape = inputs.get_cached(key, build_preconditioner), (values.shape[1], values.shape[1])
    operator = LinearOperator(shape, lambda x: apply_matrix(x) + np.float32(problem.penalty) * x, dtype=np.float32)
    inverse = LinearOperator(shape, preconditioner.make_inverse(problem.penalty), dtype=np.float32)
    weights, status = cg(operator, right_hand_side, rtol=CG_TOLERANCE, maxiter=MAX_CG_ITERATIONS, M=inverse)
    weights = weights.astype(float)
    return None if status else (weights, target_mean - input_mean @ weights)


def _compute_moments(values: np.ndarray, problem: _Problem) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the weighted means of the targets and of `values`, and the right-hand side of the normal equations."""
    sample_weight, total_weight = problem.sample_weight, problem.sample_weight.sum()
    target_mean = sample_weight @ problem.targets / total_weight
    coefficients = np.zeros((2, len(values)), values.dtype)
    coefficients[:, problem.rows] = sample_weight / total_weight, sample_weight * (problem.targets - target_mean)
    input_mean, right_hand_side = coefficients @ values
    return target_mean, input_mean, right_hand_side


def _solve_with_bias(gram: np.ndarray, targets: np.ndarray, penalties: np.ndarray, has_bias: np.ndarray) -> Solution:
    """Return dual weights and an unpenalised bias, which makes the weights of the rows in `has_bias` sum to zero."""
    target_solution, bias_solution = _solve_penalised(gram, penalties, np.column_stack([targets, has_bias])).T
    bias = (has_bias @ target_solution) / (has_bias @ bias_solution)
    return target_solution - bias_solution * bias, bias


def _solve_penalised(matrix: np.ndarray, penalties: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve (matrix + diag(penalties)) x = right_hand_side, in the dtype of `matrix` if it is well conditioned."""
    from scipy.linalg import cho_factor, cho_solve

    system = matrix.astype(matrix.dtype if matrix.trace() < MAX_FLOAT32_CONDITION_NUMBER * penalties.min() else float)
    system[np.diag_indices_from(system)] += penalties
    try:  # the matrix is symmetric, and its transpose has LAPACK's column-major order
        factor = cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
        return cho_solve(factor, right_hand_side.astype(system.dtype), check_finite=False).astype(float)
    except np.linalg.LinAlgError:  # the intersection kernel of negative values is not positive definite
        return np.linalg.solve(matrix + np.diag(penalties), right_hand_side)


class _NystromPreconditioner:
    """The leading eigenpairs of a matrix A, estimated from `products` = `probes @ A` (Frangella et al. 2023).

    They span most of A's eigenvalue range, so equalising them cuts the iteration count by a factor of about five.
    """

    def __init__(self, probes: np.ndarray, products: np.ndarray) -> None:
        factor = _compute_whitening(probes @ products.T)[1] @ products  # A is approximately factor' factor
        self._eigenvalues, whitening = _compute_whitening(factor @ factor.T)
        self._eigenvectors = whitening @ factor

    def make_inverse(self, penalty: float) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that approximates multiplication by the inverse of A + `penalty` I, up to a scale."""
        eigenvalues = self._eigenvalues + penalty
        corrections = (eigenvalues.min(initial=np.inf) / eigenvalues - 1).astype(np.float32)
        return lambda residual: residual + (corrections * (self._eigenvectors @ residual)) @ self._eigenvectors


def _compute_whitening(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of `gram` that exceed rounding error, and W such that W gram W' = I."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram.astype(float))
    mask = eigenvalues > 1e-6 * eigenvalues.max(initial=0)
    return eigenvalues[mask], (eigenvectors[:, mask] / np.sqrt(eigenvalues[mask])).T.astype(np.float32)
