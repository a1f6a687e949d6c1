"""A calibrated classifier of SPD or HPD matrices."""

from operator import itemgetter
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length

from jaxsample._core.checks import check_count
from jaxsample.interop._numpy_draws import Seed
from jaxsample.interop.sklearn.base import MixtureEstimator
from jaxsample.interop.sklearn.inputs import (
    TrainingSet,
    add_band_axis,
    build_training_set,
    check_sample_weight,
)
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._fit.components import ComponentConfig, fit_groups
from jaxsample.spd._fit.discriminants import Discriminants, Features, fit_discriminants
from jaxsample.spd._fit.features import compute_tangent_features, fit_base_points
from jaxsample.spd._fit.stacking import Calibration, fit_calibration
from jaxsample.spd._inputs import Numbers, as_reals, translate_linalg_errors
from jaxsample.spd._linalg.products import get_diagonal
from jaxsample.spd.fitting import Rank
from jaxsample.spd.mixture import (
    Mixture,
    as_mixture,
    check_component_config,
    compute_component_log_probs,
)


def _compute_features(x: np.ndarray, base_points: np.ndarray) -> Features:
    x = add_band_axis(x)
    tangents = compute_tangent_features(x, base_points)
    return Features(
        tangents, np.log(get_diagonal(x) / get_diagonal(base_points)).reshape(len(x), -1)
    )


class _TangentScorer(NamedTuple):
    base_points: np.ndarray
    discriminants: Discriminants

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        return self.discriminants.compute_scores(_compute_features(x, self.base_points))


class _DensityScorer(NamedTuple):
    mixture: Mixture

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        return compute_component_log_probs(self.mixture, x)[None]


def _fit_mixture(data: TrainingSet, model: ComponentConfig, rows: np.ndarray | slice) -> Mixture:
    x, labels, weights = data.x[rows], data.labels[rows], data.weights[rows]
    groups = [(x[labels == label], weights[labels == label]) for label in np.unique(labels)]
    return as_mixture(fit_groups(groups, model), model, x.shape[1:-2])


def _fit_tangent_scorer(data: TrainingSet, mixture: Mixture) -> tuple[_TangentScorer, Calibration]:
    base_points = fit_base_points(add_band_axis(mixture.means), mixture.weights)
    features, n = _compute_features(data.x, base_points), data.x.shape[-1]

    def fit_and_score(training_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        training = jax.tree.map(itemgetter(training_rows), (features, data.labels, data.weights))
        test_features = jax.tree.map(itemgetter(test_rows), features)
        return fit_discriminants(*training, n=n).compute_scores(test_features)  # type: ignore[misc]

    scorer = _TangentScorer(base_points, fit_discriminants(features, data.labels, data.weights, n))
    return scorer, fit_calibration(fit_and_score, data.labels, data.weights)


def _calibrate_densities(data: TrainingSet, model: ComponentConfig) -> Calibration:
    def fit_and_score(training_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        scorer = _DensityScorer(_fit_mixture(data, model, training_rows))
        return scorer.compute_scores(data.x[test_rows])

    return fit_calibration(fit_and_score, data.labels, data.weights)


def _check_priors(priors: Numbers, class_weights: np.ndarray) -> np.ndarray:
    if priors is None:
        return class_weights / class_weights.sum()
    values = np.asarray(as_reals("priors", priors), float)
    if values.shape != class_weights.shape or not (
        values.min() >= 0 and abs(values.sum() - 1) < 1e-4
    ):
        raise ValueError(
            f"priors must be {len(class_weights)} probabilities that sum to 1, in the order of "
            f"classes_, got {priors}."
        )
    values = values * (class_weights > 0)
    if not values.any():
        raise ValueError(f"priors={priors} is zero for every class with a positive sample_weight.")
    return values / values.sum()


class GaussianClassifier(ClassifierMixin, MixtureEstimator):
    """Gaussian discriminant analysis of SPD or HPD matrices, with calibrated probabilities.

    By default it combines linear and quadratic discriminants in one tangent space, with the weights
    that minimize the cross-validated log loss. So the data decide how far the classes share a
    covariance. With another `law`, `rank` or `shrinkage`, the discriminants are the log densities
    of `mixture_`, and cross-validation fits their temperature.

    Args:
        law: "wrapped", or "riemannian" for isotropic classes.
        rank: Of the wrapped Gaussians' covariances, as in `spd.fit_wrapped`.
        shrinkage: As in `spd.fit_wrapped`.
        priors: The class probabilities, in the order of `classes_`. The default is each class's
            share of the training weight.
        random_state: A seed or a NumPy generator, for `sample` and `fit_resample`.

    Attributes:
        classes_: The sorted labels. A class with no training weight has probability 0.
        mixture_: A `spd.Mixture` with a component for each class, which `sample` and
            `score_samples` use. Its fields are also `weights_`, `means_`, and `sigmas_` or
            `covariances_`.

    Examples:
        >>> from jaxsample.interop.sklearn import GaussianClassifier
        >>> x = np.array([1.0, 1.2, 8.0, 9.0])[:, None, None] * np.eye(2)
        >>> GaussianClassifier().fit(x, list("aabb")).predict([7 * np.eye(2)]).tolist()
        ['b']
    """

    _scorer: _TangentScorer | _DensityScorer

    def __init__(
        self,
        law: str = "wrapped",
        *,
        rank: Rank = "auto",
        shrinkage: float | str = "auto",
        priors: Numbers = None,
        random_state: Seed = None,
    ) -> None:
        self.law, self.rank, self.shrinkage = law, rank, shrinkage
        self.priors, self.random_state = priors, random_state

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle from version 0.1 has no priors, and predicts from uncalibrated densities."""
        super().__setstate__({"priors": None, **state})
        if "mixture_" in state and "_scorer" not in state:
            class_count = len(self.classes_)
            self._scorer = _DensityScorer(self.mixture_)
            self._calibration = Calibration(np.ones(1), np.zeros(class_count))
            self._score_columns = np.arange(class_count)

    @override_compilation(False)
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Self:
        """Fit matrices or filter banks with labels `y`."""
        if y is None:
            raise ValueError(
                "GaussianClassifier requires y to be passed, but the target y is None."
            )
        x, y = self._check_stack(X), column_or_1d(y, warn=True)
        check_consistent_length(x, y)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        weights = check_sample_weight(sample_weight, len(x))
        classes, labels = np.unique(y, return_inverse=True)
        class_weights = np.bincount(labels, weights)
        priors = _check_priors(self.priors, class_weights)
        # A class of weight zero shares a neighbor's column, and its prior of 0 masks the score.
        columns = np.maximum(np.cumsum(class_weights > 0) - 1, 0)
        model = check_component_config(
            x, len(classes) * x[0, ..., 0, 0].size, self.law, self.rank, self.shrinkage
        )
        data = build_training_set(x, weights, columns[labels])
        scorer: _TangentScorer | _DensityScorer
        with np.errstate(all="ignore"), translate_linalg_errors(X=data.x):
            mixture = _fit_mixture(data, model, slice(None))
            if (self.law, self.rank, self.shrinkage) == ("wrapped", "auto", "auto"):
                scorer, calibration = _fit_tangent_scorer(data, mixture)
            else:
                scorer, calibration = _DensityScorer(mixture), _calibrate_densities(data, model)
        fields = jax.tree.map(itemgetter(columns), (mixture.means, mixture.sigmas, mixture.covs))
        self.mixture_, self.classes_ = Mixture(priors, *fields), classes
        self._scorer, self._calibration, self._score_columns = scorer, calibration, columns
        self.n_features_in_ = x.shape[1]
        return self

    @override_compilation(False)
    def predict_log_proba(self, X: Numbers) -> np.ndarray:
        """The log probability of each class, of shape `(n_matrices, n_classes)`."""
        x = self._check_test_input(X)
        with np.errstate(all="ignore"), translate_linalg_errors(X=x):
            scores = self._calibration.combine_scores(self._scorer.compute_scores(x))
            return log_softmax(scores[:, self._score_columns] + np.log(self.weights_), 1)

    def predict(self, X: Numbers) -> np.ndarray:
        """Each row's most probable class."""
        indices = self.predict_log_proba(X).argmax(1)
        return self.classes_[indices]

    def sample(
        self, n_samples: int = 1, y: Numbers = None, *, random_state: Seed = None
    ) -> tuple[np.ndarray, ...]:
        """Draw `n_samples` rows, and return them with their labels.

        `y` is one label for all of them or one for each. By default, labels follow the priors.
        """
        rng = self._make_generator(random_state)
        if y is None:
            indices = self._sample_indices(rng, n_samples)
        else:
            count = check_count("n_samples", n_samples, minimum=0)
            classes = self.classes_[self.weights_ > 0]
            if np.shape(y) not in ((), (count,)) or not np.isin(y, classes).all():
                raise ValueError(f"y must be one or {count} of the labels {classes}, got {y}.")
            indices = np.broadcast_to(np.searchsorted(self.classes_, y), count)
        return self._sample_components(rng, indices), self.classes_[indices]

    def fit_resample(
        self, X: Numbers, y: Numbers, sample_weight: Numbers = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit, then append draws until each class has as many rows as the largest.

        This makes the classifier a sampler in an imbalanced-learn pipeline.
        """
        self.fit(X, y, sample_weight)
        x, y = self._check_stack(X), column_or_1d(y)
        counts = np.unique_counts(y).counts
        labels = np.repeat(self.classes_, (counts.max() - counts) * (self.weights_ > 0))
        return np.concatenate([x, self.sample(len(labels), labels)[0]]), np.concatenate([y, labels])
