"""Calibrate and combine discriminants by their cross-validated log loss (Wolpert, 1992)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from jaxsample.spd._fit.features import assign_folds, scale_to_effective_count

# Precisions of Gaussian priors. The coefficients multiply scores of unit root mean square.
_DISPERSION_PRECISION = 2.0  # of the coefficients around their mean
_TOTAL_PRECISION = 0.02  # of their sum
_INTERCEPT_PRECISION = 1.0
_MIN_TOTAL = 12.0  # over the row count: a few rows are no evidence against the discriminants
_MIN_SCORE_SCALE = 1e-6
_TOLERANCE = 1e-6  # of the relative change in the loss


class Calibration(NamedTuple):
    coefficients: np.ndarray  # (discriminants,), positive
    intercepts: np.ndarray  # (classes,)

    def combine_scores(self, scores: np.ndarray) -> np.ndarray:
        """Calibrated log likelihoods, from `scores` of shape (discriminants, rows, classes)."""
        return np.tensordot(self.coefficients, scores, 1) + self.intercepts


def _minimize_log_loss(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, log_priors: np.ndarray
) -> Calibration:
    count, row_count, class_count = scores.shape
    weights = scale_to_effective_count(weights)[:, None]
    # Laplace's rule of succession keeps the coefficients finite for separable classes.
    targets = (np.eye(class_count)[labels] * weights.sum() + 1) / (weights.sum() + class_count)
    centered = (scores - scores.mean(2, keepdims=True)).reshape(count, -1)
    scales = np.maximum(np.sqrt((centered**2).mean(1)), _MIN_SCORE_SCALE)
    centered /= scales[:, None]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, intercepts = parameters[:count], parameters[count:]
        logits = (coefficients @ centered).reshape(row_count, class_count) + intercepts
        log_probabilities = log_softmax(logits + log_priors, 1)
        errors = weights * (np.exp(log_probabilities) - targets)
        penalty_gradient = np.r_[
            _DISPERSION_PRECISION * (coefficients - coefficients.mean())
            + _TOTAL_PRECISION * coefficients.sum(),
            _INTERCEPT_PRECISION * intercepts,
        ]
        loss = penalty_gradient @ parameters / 2 - (weights * targets * log_probabilities).sum()
        return loss, np.r_[centered @ errors.ravel(), errors.sum(0)] + penalty_gradient

    start = np.r_[np.full(count, 1 / count), np.zeros(class_count)]
    bounds = [(_MIN_TOTAL / (count * weights.sum()), None)] * count + [(None, None)] * class_count
    solution = minimize(
        compute_loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=_TOLERANCE
    ).x
    return Calibration(solution[:count] / scales, solution[count:])


def fit_calibration(
    fit_and_score: Callable[[np.ndarray, np.ndarray], np.ndarray],
    labels: np.ndarray,
    weights: np.ndarray,
) -> Calibration:
    """`fit_and_score(training_rows, test_rows)` returns the scores that `Calibration` combines."""
    folds, rows = assign_folds(labels), np.arange(len(labels))
    # The only row of a class cannot be held out, so it is scored in sample.
    splits = [(rows[(folds != k) | (k < 0)], rows[folds == k]) for k in np.unique(folds)]
    scores = np.concatenate([fit_and_score(*split) for split in splits], 1)
    test_rows = np.concatenate([test for _, test in splits])
    log_priors = np.log(np.bincount(labels, weights))
    return _minimize_log_loss(scores, labels[test_rows], weights[test_rows], log_priors)
