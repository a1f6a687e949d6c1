"""An outlier detector for SPD or HPD matrices, with calibrated p-values."""

from typing import Self

import numpy as np
from sklearn.base import OutlierMixin

from jaxsample._core.checks import check_scalar
from jaxsample.interop.sklearn.base import MatrixEstimator
from jaxsample.interop.sklearn.inputs import add_band_axis, build_training_set, check_sample_weight
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._fit.outliers import find_inliers, fit_outlier_model
from jaxsample.spd._inputs import Numbers, translate_linalg_errors


class GaussianOutlierDetector(OutlierMixin, MatrixEstimator):
    """Detect artifacts by their Mahalanobis distance under a robustly fitted wrapped Gaussian.

    The fit discards gross artifacts, if they are up to about 15% of the training set. A p-value is
    a rank among the cross-validated distances of the other rows, so it does not assume normality.

    Args:
        alpha: The false-alarm rate of `predict` on new rows like the clean training rows.

    Attributes:
        mean_: The approximate Karcher mean of the clean training rows.
        support_: For each training row, whether the fit kept it.
        offset_: The value of `score_samples` whose p-value is `alpha`.

    Examples:
        >>> from jaxsample.interop.sklearn import GaussianOutlierDetector
        >>> signals = np.random.default_rng(0).normal(size=(50, 2, 100))
        >>> detector = GaussianOutlierDetector().fit(signals @ signals.mT / 100)
        >>> detector.predict([np.eye(2), np.diag([1.0, 9.0])]).tolist()
        [1, -1]
    """

    def __init__(self, alpha: float = 0.05) -> None:
        self.alpha = alpha

    def _get_fitted_row(self) -> np.ndarray:
        return self.mean_

    @override_compilation(False)
    def fit(self, X: Numbers, y: object = None, sample_weight: Numbers = None) -> Self:
        """Fit matrices or filter banks, which may include artifacts. `y` is ignored."""
        alpha, x = check_scalar("alpha", self.alpha, above=0, at_most=0.5), self._check_stack(X)
        data = build_training_set(x, check_sample_weight(sample_weight, len(x)))
        if len(data.x) < 3:
            raise ValueError(
                f"X needs 3 distinct rows of positive weight, got n_samples={len(data.x)}."
            )
        banks = add_band_axis(data.x)
        with np.errstate(all="ignore"), translate_linalg_errors(X=data.x):
            is_inlier = find_inliers(banks, data.weights)
            self._model = fit_outlier_model(banks[is_inlier], data.weights[is_inlier])
        base_points = np.mean([fold.base_points for fold in self._model.folds], 0)
        self.mean_: np.ndarray = base_points.reshape(x.shape[1:])
        self.support_ = is_inlier[data.inverse] & (data.inverse >= 0)
        self.offset_, self.n_features_in_ = -self._model.compute_threshold(alpha), x.shape[1]
        return self

    @override_compilation(False)
    def score_samples(self, X: Numbers) -> np.ndarray:
        """Each row's negative log Mahalanobis distance. Lower is more abnormal."""
        x = self._check_test_input(X)
        with np.errstate(all="ignore"), translate_linalg_errors(X=x):
            return -self._model.compute_log_distances(add_band_axis(x))

    def compute_p_values(self, X: Numbers) -> np.ndarray:
        """For each row, the probability that a new clean row has a lower score.

        Values below 1 / (clean training rows + 1) extrapolate an exponential tail.
        """
        scores = self.score_samples(X)
        return self._model.compute_p_values(-scores)

    def decision_function(self, X: Numbers) -> np.ndarray:
        """`score_samples` minus `offset_`, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Numbers) -> np.ndarray:
        """-1 for each row whose p-value is below `alpha`, and 1 for the others."""
        return np.where(self.decision_function(X) < 0, -1, 1)
