import numpy as np

from voxmood.learners.kernel_machine import KernelMachine, Solution

MAX_BASIS_SIZE = 400  # training vectors that may get a weight; the cost is cubic in this number


class Rvm(KernelMachine, frozen=True, tag="rvm"):
    """A relevance vector machine: sparse Bayesian regression, with one basis function for each training vector."""

    def solve_gram(self, gram: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, is_score: bool) -> Solution:
        from sklearn.linear_model import ARDRegression

        basis = np.unique(np.linspace(0, len(gram) - 1, MAX_BASIS_SIZE).astype(int))
        # The default hyperprior keeps every weight's precision finite, and so prunes almost no basis function.
        model = ARDRegression(lambda_1=1e-12, lambda_2=1e-12).fit(gram[:, basis], targets)
        weights = np.zeros(len(gram))
        weights[basis] = model.coef_
        # ARDRegression does not support `sample_weight`, so class imbalance is corrected in the bias.
        return weights, model.intercept_ - (0 if is_score else targets.mean())
