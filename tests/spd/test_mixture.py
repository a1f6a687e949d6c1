import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from jaxsample import spd
from jaxsample.spd._engine.compile_policy import override_compilation
from tests.support import assert_mean, make_key, make_random_spd, record_compilations

WEIGHTS = np.array([0.2, 0.3, 0.5])


def make_true_mixture(law, beta):
    means = np.stack(
        [scale * make_random_spd(2, beta, seed) for seed, scale in enumerate((1, 3, 9))]
    )
    if law == "riemannian":
        return spd.Mixture(WEIGHTS, means, sigmas=[0.2, 0.6, 0.4])
    covs = np.stack([0.2 * make_random_spd(2 + beta, seed=seed) for seed in range(3)])
    return spd.Mixture(WEIGHTS, means, covs=covs)


@pytest.mark.parametrize(("law", "beta"), [("wrapped", 1), ("riemannian", 2)])
@override_compilation(False)
@pytest.mark.slow
def test_fitting_its_own_draws_recovers_a_mixture(law, beta):
    true = make_true_mixture(law, beta)
    x, labels = true.sample(make_key(), 30_000)
    assert_mean(np.asarray(labels)[:, None] == np.arange(3), WEIGHTS)
    fitted, info = spd.fit_mixture(make_key(1), x, 3, law=law, num_restarts=2, tolerance=1e-6)
    order = np.argsort(fitted.weights)
    assert info.is_converged
    np.testing.assert_allclose(fitted.weights[order], WEIGHTS, atol=0.012)
    assert spd.distance(fitted.means[order], true.means).max() < 0.04
    if law == "wrapped":
        np.testing.assert_allclose(fitted.covs[order], true.covs, atol=0.015)
    else:
        np.testing.assert_allclose(fitted.sigmas[order], true.sigmas, 0.02)
    assert info.log_likelihood == pytest.approx(fitted.log_prob(x).mean(), abs=1e-4)

    with record_compilations() as compiled:
        other = spd.fit_mixture(make_key(2), x[:777], 3, law=law)[0]
    assert not compiled
    assert other.bic(x[:777]) < spd.fit_mixture(make_key(2), x[:777], 3, law=law, max_steps=1)[
        0
    ].bic(x[:777])


def test_density_and_the_criterion_follow_their_formulas():
    mixture, x = (
        make_true_mixture("wrapped", 1),
        np.stack([make_random_spd(2, seed=seed) for seed in range(9)]),
    )
    rows = zip(mixture.means, mixture.covs, strict=True)
    joint = np.stack([spd.wrapped_log_prob(x, *row) for row in rows], 1) + np.log(WEIGHTS)
    total = logsumexp(joint, 1)
    np.testing.assert_allclose(mixture.log_prob(x), total)
    np.testing.assert_allclose(mixture.responsibilities(x), np.exp(joint - total[:, None]))
    assert mixture.bic(x) == pytest.approx((2 + 3 * (3 + 6)) * np.log(9) - 2 * total.sum())


@pytest.mark.parametrize("options", [{"law": "wrapped"}, {"law": "wrapped", "rank": 1}, {}])
@pytest.mark.usefixtures("unoptimized")
def test_empty_and_collapsing_components_stay_finite(options):
    one, other = make_random_spd(2), make_random_spd(2, seed=1)
    dispersed = [make_random_spd(2, seed=seed) for seed in range(30)]
    for x in ([one] * 20, [one] * 20 + [other] * 20, dispersed[:3], [*dispersed, 1e9 * one]):
        mixture, _ = spd.fit_mixture(make_key(), x, 3, **options)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(mixture))
        assert np.isfinite(mixture.log_prob(dispersed)).all()
    # The outlier has a component of its own, no narrower than the others.
    assert mixture.log_prob(1e9 * one) < mixture.log_prob(dispersed).max()


def test_invalid_input_raises():
    x = np.stack([np.eye(2)] * 3)
    with pytest.raises(ValueError, match="at least as many matrices"):
        spd.fit_mixture(make_key(), x, 4)
    with pytest.raises(ValueError, match="law must be one of"):
        spd.fit_mixture(make_key(), x, 1, law="normal")
    with pytest.raises(ValueError, match="sum to 1"):
        spd.Mixture([1, 1, 1], x, sigmas=[1, 1, 1])
    with pytest.raises(ValueError, match="one row for each component"):
        spd.Mixture(WEIGHTS, x, sigmas=[1, 1])


@pytest.mark.parametrize("law", ["wrapped", "riemannian"])
@pytest.mark.usefixtures("unoptimized")
def test_filter_bank_mixture_has_independent_bands(law):
    single = make_true_mixture(law, 1)
    fields = single.means, single.sigmas, single.covs
    mixture = spd.Mixture(WEIGHTS, *jax.tree.map(lambda x: np.stack([x, x[::-1]], 1), fields))
    x, labels = mixture.sample(make_key(), 500)
    t = spd.log_map(x, mixture.means[np.asarray(labels)])
    assert_mean(t, 0)
    assert_mean(t[:, 0] * t[:, 1], 0)
    first, second = (single.log_responsibilities(x[:, b]) - np.log(WEIGHTS) for b in (0, 1))
    expected = logsumexp(first + second[:, ::-1] + np.log(WEIGHTS), 1) + single.log_prob(x).sum(1)
    np.testing.assert_allclose(mixture.log_prob(x), expected)
