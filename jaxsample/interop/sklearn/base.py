"""The estimators' base classes."""

from operator import itemgetter

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsample._core.checks import check_count
from jaxsample.interop._numpy_draws import Generator, Seed, draw_matrices, make_generator
from jaxsample.interop.sklearn.inputs import check_matrix_stack, convert_to_double
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._inputs import Numbers, check_positive_definite, match_field
from jaxsample.spd._linalg.covariance import Covariance
from jaxsample.spd.mixture import Mixture


class MatrixEstimator(BaseEstimator):
    """An estimator whose rows are matrices or filter banks."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _get_fitted_row(self) -> np.ndarray:
        """An array with the shape and the dtype of one training row."""
        raise NotImplementedError

    def _check_stack(self, X: Numbers) -> np.ndarray:
        return check_matrix_stack(X)

    def _check_test_input(self, X: Numbers) -> np.ndarray:
        check_is_fitted(self)
        x, row = self._check_stack(X), self._get_fitted_row()
        if x.shape[1:] != row.shape:
            raise ValueError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting {len(row)} "
                f"features as input: the row shape {x.shape[1:]} does not match {row.shape}."
            )
        x = match_field("X", x, row)
        if (double := convert_to_double(x)) is not x:
            check_positive_definite("X", x)
        return double


class MixtureEstimator(MatrixEstimator):
    """An estimator with one Gaussian for each component or class."""

    mixture_: Mixture
    random_state: Seed

    @property
    def weights_(self) -> np.ndarray:
        return self.mixture_.weights

    @property
    def means_(self) -> np.ndarray:
        return self.mixture_.means

    @property
    def sigmas_(self) -> np.ndarray | None:
        return self.mixture_.sigmas

    @property
    def covariances_(self) -> Covariance | None:
        return self.mixture_.covs

    def _get_fitted_row(self) -> np.ndarray:
        return self.means_[0]

    def predict_log_proba(self, X: Numbers) -> np.ndarray:
        raise NotImplementedError

    def predict_proba(self, X: Numbers) -> np.ndarray:
        """The probability of each component or class, of shape `(n_matrices, K)`."""
        return np.exp(self.predict_log_proba(X))

    @override_compilation(False)
    def score_samples(self, X: Numbers) -> np.ndarray:
        """Each row's log density under `mixture_`, with respect to the Riemannian volume."""
        x = self._check_test_input(X)
        return np.array(self.mixture_.log_prob(x))

    def _sample_components(self, rng: Generator, indices: np.ndarray) -> np.ndarray:
        scales = self.sigmas_ if self.covariances_ is None else self.covariances_
        x = np.empty((len(indices), *self.means_.shape[1:]), self.means_.dtype)
        for component in np.unique(indices):
            rows = np.flatnonzero(indices == component)
            for band in np.ndindex(self.means_.shape[1:-2]):
                mean, scale = jax.tree.map(itemgetter((component, *band)), (self.means_, scales))
                x[rows, *band] = draw_matrices(rng, len(rows), mean, scale)
        return x

    def _make_generator(self, random_state: Seed) -> Generator:
        check_is_fitted(self)
        return make_generator(self.random_state if random_state is None else random_state)

    def _sample_indices(self, rng: Generator, n_samples: int) -> np.ndarray:
        count = check_count("n_samples", n_samples, minimum=0)
        return rng.choice(len(self.weights_), count, p=self.weights_ / self.weights_.sum())
