import pickle

import numpy as np
import pytest
from pyriemann.classification import TSClassifier
from pyriemann.estimation import Covariances
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import check_array
from sklearn.utils.estimator_checks import check_estimator

from benchmarks import matrix_estimators
from benchmarks.trials import add_artifacts, load_emg, simulate_trials
from jaxsample import spd
from jaxsample.interop.sklearn import GaussianClassifier, GaussianMixture, GaussianOutlierDetector
from tests.support import ROOT, assert_mean, record_compilations

pytestmark = pytest.mark.usefixtures("unoptimized")

X, Y = load_emg()
# A band of channels 0 and 1, and one of channels 4 and 5.
BANKS = np.stack([X[:, :2, :2], X[:, 4:6, 4:6]], 1)
ESTIMATORS = [
    GaussianClassifier(),
    GaussianClassifier("riemannian"),
    GaussianMixture(2, n_init=1, tol=1e-2, random_state=0),
    GaussianOutlierDetector(),
]


def test_classifier_beats_tsclassifier_on_emg_without_compiling():
    with record_compilations() as compiled:
        ours = matrix_estimators.score_emg_folds(GaussianClassifier())
    assert not compiled
    assert (ours <= matrix_estimators.score_emg_folds(TSClassifier())).all()
    assert cross_val_score(GaussianClassifier("riemannian"), X, Y).mean() == pytest.approx(
        0.845, abs=0.01
    )


@pytest.mark.parametrize("effect", ["channels", "dense"])
def test_classifier_beats_tsclassifier_with_few_trials(effect):
    models = GaussianClassifier(), TSClassifier()
    ours, theirs = matrix_estimators.score_simulations(models, 14, 40, effect, 6).mean(0)
    assert (ours <= theirs).all()


def test_classifier_separates_classes_that_differ_only_in_dispersion():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = np.exp(rng.normal(size=(400, 4, 1)) * (0.1 + 0.5 * y[:, None, None])) * np.eye(4)
    assert GaussianClassifier().fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.9


def test_classifier_stays_uncertain_about_random_labels():
    x, y = simulate_trials(np.random.default_rng(0), 14, 260, class_count=1)
    y = np.arange(260) % 2
    log_probs = GaussianClassifier().fit(x[:60], y[:60]).predict_log_proba(x[60:])
    assert -log_probs[np.arange(200), y[60:]].mean() < np.log(2) + 0.08


def test_priors_shift_the_log_odds():
    x, y, priors = X[::8], Y[::8], np.array([0.6, 0.1, 0.1, 0.1, 0.1])
    default, shifted = (GaussianClassifier(priors=p).fit(x, y) for p in (None, priors))
    shifts = shifted.predict_log_proba(x) - default.predict_log_proba(x)
    shifts -= np.log(priors / (np.bincount(y) / len(y)))
    assert np.ptp(shifts, axis=1).max() < 1e-9
    with pytest.raises(ValueError, match="priors must be 5 probabilities"):
        GaussianClassifier(priors=[0.5, 0.5]).fit(x, y)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_integer_weights_equal_repeated_rows_in_any_order(estimator):
    rng, x, y = np.random.default_rng(0), BANKS[::6], Y[::6]
    weights = rng.integers(4, size=len(x))
    rows = rng.permutation(np.repeat(np.arange(len(x)), weights))
    weighted = clone(estimator).fit(x, y, sample_weight=weights)
    repeated, unweighted = clone(estimator).fit(x[rows], y[rows]), clone(estimator).fit(x, y)
    method = "predict_proba" if hasattr(estimator, "predict_proba") else "compute_p_values"
    results = [getattr(model, method)(BANKS[1::6]) for model in (weighted, repeated, unweighted)]
    np.testing.assert_allclose(results[0], results[1], atol=1e-12)
    assert abs(results[0] - results[2]).max() > 0.01


def test_class_of_weight_zero_stays_in_classes():
    x, y = X[::8], Y[::8]
    model = GaussianClassifier().fit(x, y, sample_weight=y != 0)
    expected = GaussianClassifier().fit(x[y != 0], y[y != 0]).predict_proba(x)
    assert model.classes_.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(model.predict_proba(x), np.c_[np.zeros(len(x)), expected])


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_complex_dtype_does_not_change_a_real_fit(estimator):
    model, x = clone(estimator).fit(BANKS[::6], Y[::6]), BANKS[:9]
    np.testing.assert_array_equal(model.score_samples(x + 0j), model.score_samples(x))
    with pytest.raises(ValueError, match="nonzero imaginary part"):
        model.predict(x + 0.01j * x * [[0, 1], [-1, 0]])
    with pytest.raises(ValueError, match=r"\(2, 2\) does not match \(2, 2, 2\)"):
        model.predict(x[:2, 0])


def test_filter_bank_estimators_combine_the_bands():
    rng, y = np.random.default_rng(0), np.arange(200) % 4
    signals = rng.normal(size=(200, 2, 2, 50))
    signals[:, :, 0] *= 1 + 3 * np.c_[y % 2, y // 2][..., None]  # each band has one bit of y
    x = signals @ signals.mT
    classifier = GaussianClassifier(random_state=0).fit(x[:100], y[:100])
    assert classifier.score(x[100:], y[100:]) == 1
    assert classifier.score(*classifier.sample(40)) == 1
    mixture = GaussianMixture(4, random_state=0).fit(x)
    assert adjusted_rand_score(y, mixture.predict(x)) == 1
    for band in (0, 1):
        expected = spd.fit(x[mixture.predict(x) == 0, band])[1]
        assert mixture.sigmas_[0, band] == pytest.approx(expected, rel=1e-3)
    detector = GaussianOutlierDetector(0.001).fit(x[y == 0])
    assert detector.predict(x[:4]).tolist() == [1, -1, -1, -1]


def test_fit_resample_appends_draws_to_the_smaller_classes():
    rows = np.r_[np.flatnonzero(Y == 1)[:30], np.flatnonzero(Y == 2)[:10]]
    x, y = X[rows, :2, :2], np.array(list("abc"))[Y[rows]]
    model = GaussianClassifier(random_state=0)
    resampled_x, resampled_y = model.fit_resample(x, y)
    assert resampled_y.tolist() == ["b"] * 30 + ["c"] * 30
    np.testing.assert_array_equal(resampled_x[:40], x)
    assert_mean(spd.log_map(resampled_x[40:], spd.fit(x[30:])[0]), 0)


def test_detector_is_calibrated_and_finds_more_artifacts_than_potato():
    false_alarm_rate, ours, theirs = matrix_estimators.score_detectors(X, fold_count=2)
    assert 0.02 < false_alarm_rate < 0.08
    assert (ours > theirs).all()


def test_detector_is_calibrated_with_mild_artifacts_in_training():
    false_alarm_rate, _, _ = matrix_estimators.score_detectors(X, fold_count=2, contamination=0.1)
    assert 0.02 < false_alarm_rate < 0.08


def test_detector_discards_training_artifacts():
    """A calibrated detector fails the bounds on false alarms with probability under 1e-3."""
    rng = np.random.default_rng(0)
    x = simulate_trials(rng, 8, 2000, class_count=1)[0]
    artifacts = add_artifacts(rng, x[:200], "blink")
    detector = GaussianOutlierDetector().fit(np.r_[artifacts[:100], x[200:1000]])
    assert detector.support_[:100].mean() < 0.15 and detector.support_[100:].mean() > 0.99
    assert (detector.predict(artifacts[100:]) == -1).all()
    p_values = detector.compute_p_values(x[1000:])
    np.testing.assert_array_equal(detector.predict(x[1000:]) == -1, p_values < 0.05)
    assert 0.015 < (p_values < 0.05).mean() < 0.085 and 0.42 < (p_values < 0.5).mean() < 0.58


class TabularInput:
    """Embeds each row of scikit-learn's 2-d test data as a filter bank of 1 x 1 matrices."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags

    def _check_stack(self, X):
        table = check_array(X, dtype=float, ensure_all_finite=False)
        return super()._check_stack(np.exp(np.arcsinh(table))[:, :, None, None])


class TabularClassifier(TabularInput, GaussianClassifier):
    pass


class TabularMixture(TabularInput, GaussianMixture):
    pass


class TabularDetector(TabularInput, GaussianOutlierDetector):
    pass


@pytest.mark.parametrize(
    "estimator", [TabularClassifier(), TabularMixture(n_init=1), TabularDetector()], ids=repr
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_scikit_learn_estimator_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_pickled_by_version_0_1_still_predict():
    with (ROOT / "tests/data/matrix_estimators_0.1.pkl").open("rb") as file:
        stored = pickle.load(file)
    for model, x, expected in stored:
        np.testing.assert_allclose(model.predict_log_proba(x), expected, atol=1e-9)
        assert clone(model).get_params() == model.get_params()


@pytest.mark.slow
def test_mixture_clusters_emg_and_a_new_size_compiles_nothing():
    model = GaussianMixture(5, random_state=0)
    assert adjusted_rand_score(Y, model.fit_predict(X)) > 0.40  # pyRiemann's Kmeans gives 0.3999
    with record_compilations() as compiled:
        again = clone(model).fit(X[:300])
        assert again.bic(X[:333]) > again.aic(X[:333])
        with pytest.warns(ConvergenceWarning):
            clone(model).set_params(max_iter=1, n_init=1).fit(X[:50])
    assert not compiled
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    np.testing.assert_array_equal(clone(model).fit(X[:300]).means_, again.means_)


@pytest.mark.slow
def test_pipelines_from_signals_in_other_processes():
    rng, y = np.random.default_rng(0), np.repeat(["left", "right"], 20)
    signals = rng.normal(size=(40, 8, 100))
    signals[:20, 0] *= 3
    pipeline = make_pipeline(Covariances(), GaussianClassifier())
    assert cross_val_score(pipeline, signals, y, cv=2, n_jobs=2).min() == 1
    clusters = make_pipeline(Covariances(), GaussianMixture(5, random_state=0)).fit_predict(signals)
    assert not set(clusters[:20]) & set(clusters[20:])
    with pytest.raises(ValueError, match="Covariances"):
        GaussianClassifier().fit(signals, y)


def test_draws_follow_each_fitted_class():
    model = GaussianClassifier(random_state=0).fit(X[:, :2, :2], np.array(list("abcde"))[Y])
    x, y = model.sample(20_000)
    assert x.dtype == np.float64
    assert_mean(y[:, None] == model.classes_, model.weights_)
    t = np.concatenate(
        [spd.log_map(part, model.means_[1]) for part in np.array_split(x[y == "b"], 20)]
    )
    assert_mean(t[:, :, None] * t[:, None], model.covariances_[1])
    with record_compilations() as compiled:
        assert model.sample(3, "c", random_state=1)[1].tolist() == ["c"] * 3
    assert not compiled
    with pytest.raises(ValueError, match="labels"):
        model.sample(3, "z")


def test_zero_weights_singleton_classes_and_invalid_calls():
    weighted = GaussianClassifier().fit(X, Y, sample_weight=np.arange(len(X)) < 400)
    plain = GaussianClassifier().fit(X[:400], Y[:400])
    np.testing.assert_allclose(weighted.predict_log_proba(X), plain.predict_log_proba(X))
    for count in (2, 4):  # one class, or both, has a single matrix
        singleton_model = GaussianClassifier().fit(X[: 100 * count : 100], np.arange(count) > 0)
        assert singleton_model.predict(X[:101:100]).tolist() == [False, True]
    with pytest.raises(NotFittedError):
        GaussianClassifier().predict(X)
    with pytest.raises(ValueError, match="does not match"):
        plain.predict(X[:, :3, :3])
