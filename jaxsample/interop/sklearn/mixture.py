"""A Gaussian mixture of SPD or HPD matrices."""

import warnings
from typing import Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning

from jaxsample.interop._numpy_draws import Seed, make_generator
from jaxsample.interop.sklearn.base import MixtureEstimator
from jaxsample.interop.sklearn.inputs import build_training_set, check_sample_weight
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._inputs import Numbers
from jaxsample.spd.fitting import Rank
from jaxsample.spd.mixture import check_component_count, fit_mixture_with_rng


class GaussianMixture(DensityMixin, MixtureEstimator):
    """A mixture of Gaussians on SPD or HPD matrices, fitted by `spd.fit_mixture`.

    Args:
        n_components: The number of components.
        law: "riemannian" for isotropic components, which suit clustering, or "wrapped" for a
            covariance in each, which fits real densities far better.
        rank: Of the wrapped Gaussians' covariances, as in `spd.fit_wrapped`.
        shrinkage: As in `spd.fit_wrapped`.
        n_init: The number of starts to try.
        max_iter: The most steps to take from one start.
        tol: It stops when the mean log-likelihood changes by less.
        random_state: A seed or a NumPy generator, for the starts and for `sample`.

    Attributes:
        mixture_: The `spd.Mixture`, whose fields are also `weights_`, `means_`, and `sigmas_` or
            `covariances_`.
        converged_: Whether it stopped before `max_iter`.
        n_iter_: The number of steps from the start that was kept.

    Examples:
        >>> from jaxsample.interop.sklearn import GaussianMixture
        >>> x = np.exp([0.0, 0.1, 0.2, 5.0, 5.1]).reshape(5, 1, 1)
        >>> labels = GaussianMixture(2, random_state=0).fit_predict(x)
        >>> sorted(np.bincount(labels).tolist())
        [2, 3]
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        law: str = "riemannian",
        rank: Rank = "auto",
        shrinkage: float | str = "auto",
        n_init: int = 4,
        max_iter: int = 200,
        tol: float = 1e-4,
        random_state: Seed = None,
    ) -> None:
        self.n_components, self.law, self.rank, self.shrinkage = n_components, law, rank, shrinkage
        self.n_init, self.max_iter, self.tol = n_init, max_iter, tol
        self.random_state = random_state

    def fit(self, X: Numbers, y: object = None, sample_weight: Numbers = None) -> Self:
        """Fit matrices, or filter banks with independent bands in each component. Ignores `y`."""
        x = self._check_stack(X)
        count = check_component_count(self.n_components, len(x))
        data = build_training_set(x, check_sample_weight(sample_weight, len(x)))
        rng = np.random.default_rng(
            np.frombuffer(make_generator(self.random_state).bytes(16), "u4")
        )
        options = self.law, self.rank, self.shrinkage, self.n_init, self.max_iter, self.tol
        self.mixture_, info = fit_mixture_with_rng(rng, data.x, data.weights, count, *options)
        self.n_features_in_ = x.shape[1]
        self.converged_, self.n_iter_ = info.is_converged, info.num_steps
        if not self.converged_:
            message = f"EM did not converge in {self.max_iter} steps. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    @override_compilation(False)
    def predict_log_proba(self, X: Numbers) -> np.ndarray:
        """The log probability of each component, of shape `(n_matrices, n_components)`."""
        x = self._check_test_input(X)
        return np.array(self.mixture_.log_responsibilities(x))

    def predict(self, X: Numbers) -> np.ndarray:
        """Each row's most probable component."""
        return self.predict_log_proba(X).argmax(1)

    def fit_predict(
        self, X: Numbers, y: object = None, sample_weight: Numbers = None
    ) -> np.ndarray:
        """Fit, and return each row's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def score(self, X: Numbers, y: object = None, sample_weight: Numbers = None) -> float:
        """The weighted mean log density."""
        log_probs = self.score_samples(X)
        return float(
            np.average(log_probs, weights=check_sample_weight(sample_weight, len(log_probs)))
        )

    @override_compilation(False)
    def bic(self, X: Numbers) -> float:
        """The Bayesian information criterion. Lower is better."""
        x = self._check_test_input(X)
        return float(self.mixture_.bic(x))

    def aic(self, X: Numbers) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self.mixture_.num_parameters)

    def sample(self, n_samples: int = 1, *, random_state: Seed = None) -> tuple[np.ndarray, ...]:
        """Draw `n_samples` rows, and return them with the component of each."""
        rng = self._make_generator(random_state)
        indices = self._sample_indices(rng, n_samples)
        return self._sample_components(rng, indices), indices
