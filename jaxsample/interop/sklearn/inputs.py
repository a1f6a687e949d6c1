"""Validate the estimators' input, and reduce a training set to a canonical form."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from jaxsample.spd._inputs import Numbers, as_matrices, as_reals, check_positive_definite
from jaxsample.spd.fitting import check_weights, replace_unweighted_matrices


class TrainingSet(NamedTuple):
    """Distinct rows of positive weight, sorted by label and then by determinant.

    It depends neither on the order of the input nor on whether rows are repeated or weighted.
    """

    x: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    inverse: np.ndarray  # for each input row, its index here, or -1 if its weight is zero


def check_matrix_stack(X: Numbers) -> np.ndarray:
    """Check the shape and the dtype, and keep the precision."""
    if issparse(X):
        raise TypeError("X must be a dense stack of matrices, got a sparse array.")
    array = np.asanyarray(X)
    if array.ndim not in (3, 4) or not array.size or array.shape[-2] != array.shape[-1]:
        raise ValueError(
            "X must be square matrices, of shape (n_matrices, [n_bands,] n, n), "
            f"got shape {array.shape}. For signals, put pyriemann.estimation.Covariances before "
            "this step. For bands on the last axis, pass np.moveaxis(X, -1, 1)."
        )
    if array.dtype.kind in "Oiu":
        return as_matrices("X", np.array(array.tolist()) * 1.0)
    return np.asarray(as_matrices("X", X if isinstance(X, list | tuple) else array))


def convert_to_double(x: np.ndarray) -> np.ndarray:
    return x.astype(np.promote_types(x.dtype, np.float64), copy=False)


def add_band_axis(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1, *x.shape[-2:])


def check_sample_weight(sample_weight: Numbers, row_count: int) -> np.ndarray:
    """Return float64 weights on their original scale, so that sums of integers stay exact."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = np.asanyarray(sample_weight)
    weights = np.asarray(as_reals("sample_weight", weights * np.float64(1)))
    if weights.shape not in ((), (row_count,)):
        raise ValueError(f"sample_weight must have shape ({row_count},), got {weights.shape}.")
    weights = np.broadcast_to(weights, row_count)
    check_weights(weights, weights.shape, (0,), "sample_weight")
    return weights


def build_training_set(
    x: np.ndarray, weights: np.ndarray, labels: np.ndarray | None = None
) -> TrainingSet:
    """Validate `x` in its own precision, and merge equal rows so that no two folds share one."""
    check_positive_definite(
        "X", replace_unweighted_matrices(x, weights.reshape(-1, *[1] * (x.ndim - 3)))
    )
    rows = np.flatnonzero(weights)
    x, labels = x[rows], np.zeros(len(rows), int) if labels is None else labels[rows]
    row_bytes = np.ascontiguousarray(x).reshape(len(x), -1).view(f"V{x[0].nbytes}")[:, 0]
    matrix_ids = np.unique(row_bytes, return_inverse=True)[1]
    _, first, groups = np.unique(labels * len(x) + matrix_ids, True, True)
    x, labels = convert_to_double(x[first]), labels[first]
    order = np.lexsort((np.linalg.slogdet(add_band_axis(x))[1].sum(1), labels))
    inverse = np.full(len(weights), -1)
    inverse[rows] = np.argsort(order)[groups]
    merged = np.bincount(inverse[rows], weights[rows])
    return TrainingSet(x[order], labels[order], merged / merged.max(), inverse)
