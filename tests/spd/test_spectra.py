"""The distribution of the log-eigenvalues."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import eigvalsh_tridiagonal

import jaxsample as js
from jaxsample._core.random import convert_key_to_seed, offset_seed
from jaxsample.spd._linalg.sturm import compute_eigenvalues
from jaxsample.spd._spectrum import envelopes, rejection, transport
from jaxsample.spd._spectrum.plan import tabulate_routes
from tests.support import (
    MIN_P,
    REFERENCE,
    assert_distribution,
    assert_mean,
    assert_stein_identity,
    make_key,
)

SIZES = [(1, 1), (2, 1), (2, 2), (3, 1), (8, 2), (16, 1)]


@cache
def get_traced_sampler(n, beta):
    return jax.jit(
        partial(js.spd.sample_r, n=n, shape=min(100_000, 400_000 // n**2 + 2000), beta=beta)
    )


def compute_gap_cdf(sigma, beta):
    gaps = np.linspace(1e-9 * sigma, 12 * sigma + beta * sigma**2, 20_001)
    log_density = -(gaps**2) / (4 * sigma**2) + beta * (gaps / 2 + np.log(-np.expm1(-gaps)))
    density = np.exp(log_density - log_density.max())
    mass = np.cumsum(density) - density / 2
    return lambda x: np.interp(x, gaps, mass / mass[-1])


def assert_pair_distribution(r, sigma, beta):
    assert_distribution(abs(r[:, 0] - r[:, 1]), compute_gap_cdf(sigma, beta))
    assert_distribution(r.mean(1), stats.norm(0, sigma / 2**0.5).cdf)
    assert_mean(r[:, 0] > r[:, 1], 0.5)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("sigma", [1e-4, 0.01, 1, 2, 4, 10])
@pytest.mark.usefixtures("unoptimized")
def test_pairs_match_quadrature(sigma, beta):
    r = np.asarray(js.rejection_r2(make_key(1), sigma, 100_000, beta=beta))
    assert_pair_distribution(r, sigma, beta)
    assert len(np.unique(r, axis=0)) > len(r) - 10  # nothing is padded or repeated


@pytest.mark.usefixtures("unoptimized")
def test_statistical_check_detects_missing_acceptance_step(monkeypatch):
    def accept_all(*args):
        r, is_accepted = envelopes.draw_hermite_candidates(*args)
        return r, is_accepted | True

    monkeypatch.setitem(rejection._CANDIDATES, "hermite", accept_all)
    with pytest.raises(AssertionError):
        assert_pair_distribution(np.asarray(js.rejection_r2(make_key(1), 2.0, 100_001)), 2.0, 1)


@pytest.mark.parametrize(("n", "beta"), SIZES)
def test_reference_moments_and_both_sides_of_each_switch(n, beta):
    sample = get_traced_sampler(n, beta)
    rows = REFERENCE[(REFERENCE[:, 0] == n) & (REFERENCE[:, 2] == beta)]
    assert len(rows) == 6
    for seed, (_, sigma, _, _, mean, variance) in enumerate(rows):
        squares = (np.asarray(sample(make_key(seed), sigma=float(sigma)), float) ** 2).sum(1)
        assert_mean(np.c_[squares, (squares - mean) ** 2], [mean, variance])
    for switch in tabulate_routes(n, beta, "auto").switches:
        for sigma in (0.999 * switch, 1.001 * switch):
            assert_stein_identity(sample(make_key(9), sigma=sigma), sigma, beta)


@pytest.mark.parametrize(("n", "spread", "method"), [(64, 1, "rejection"), (128, 3, "transport")])
@pytest.mark.slow
def test_large_matrices_match_the_reference(n, spread, method):
    _, sigma, _, _, mean, _ = next(
        row for row in REFERENCE if row[0] == n and abs(row[1] * n**0.5 - spread) < 0.1
    )
    assert js.spd.sampling_plan(n, sigma).method == method
    assert_mean((np.asarray(js.spd.sample_r(make_key(), n, sigma, 600), float) ** 2).sum(1), mean)


def test_draws_are_independent_and_in_random_order():
    r = np.asarray(get_traced_sampler(16, 1)(make_key(), sigma=0.75))
    squares = stats.zscore((r**2).sum(1))
    assert_mean(squares[1:] * squares[:-1], 0)
    assert stats.chisquare(np.bincount(r.argmax(1))).pvalue > MIN_P
    assert_distribution(r.mean(1), stats.norm(0, 0.75 / 4).cdf)


@pytest.mark.parametrize(("n", "beta"), [(2, 1), (2, 2), (3, 1), (8, 2), (30, 1)])
@pytest.mark.usefixtures("unoptimized")
def test_envelopes_bound_the_density(n, beta, x64):
    rng = np.random.default_rng(n)
    sigma = np.exp(rng.uniform(np.log(0.01), np.log(5), 3000)) / n**0.5
    points = rng.standard_t(2, (n, 3000)) * rng.uniform(0.01, 3, 3000)
    # Two clusters are the Hermite envelope's tightest case, so try them at every width.
    signs = np.where(np.arange(n) % 2, 1, -1)[:, None]
    points[:, :1500] = signs * rng.uniform(0, 4, 1500) + 0.01 * points[:, :1500]
    sigma[:500] *= 4
    line = envelopes.compute_tangent_line(sigma, n, beta)
    hermite = jax.jit(envelopes.compute_hermite_log_ratio, static_argnums=3)(points, *line, beta)
    chamber = jax.jit(envelopes.compute_chamber_log_ratio, static_argnums=2)(points, sigma, beta)[1]
    assert -0.05 < np.max(hermite) < 1e-9
    assert -np.inf < np.max(chamber) < 1e-9


def test_hermite_proof_holds_up_to_its_limit():
    """The one inequality of docs/matrix-algorithms.md that is left to arithmetic."""
    z = np.linspace(1e-3, (envelopes._MAX_TANGENT / (2 * np.pi)) ** 2, 10_000)
    assert z[-1] < 1 / 4
    assert (2 * np.log1p(z) - np.log1p(4 * z) + 2 * z / (1 + 4 * z) < 0).all()


@pytest.mark.parametrize(
    ("n", "spread", "beta", "expected"),
    [(16, 2, 1, 0.67), (8, 3, 2, 0.13), (2, 5, 1, 0.99), (4, 3, 1, 0.82)],
)
@pytest.mark.usefixtures("unoptimized")
def test_plan_gives_the_real_acceptance_rate(n, spread, beta, expected):
    sigma = spread / n**0.5
    plan = js.spd.sampling_plan(n, sigma, beta=beta)
    assert plan.exact and plan.method == "rejection"
    candidates = jax.jit(rejection._CANDIDATES[plan.envelope], static_argnums=(2, 3))
    seeds = offset_seed(convert_key_to_seed(make_key()), jnp.arange(50_000))
    measured = candidates(seeds, jnp.array([sigma]), n, beta)[1].mean()
    np.testing.assert_allclose([measured, expected], plan.acceptance, atol=0.012)


@pytest.mark.parametrize("beta", [1, 2])
def test_acceptance_at_n_2_is_at_least_70_percent(beta):
    plans = [js.spd.sampling_plan(2, sigma, beta=beta) for sigma in np.geomspace(1e-4, 10, 300)]
    assert min(plan.acceptance for plan in plans) >= 0.7


@pytest.mark.parametrize(("n", "beta"), [(3, 2), (32, 2), (64, 1)])
@pytest.mark.usefixtures("unoptimized")
def test_large_sigma_selects_chamber_envelope(n, beta):
    for sigma in (7.0, 10.0, 100.0):
        plan = js.spd.sampling_plan(n, sigma, beta=beta)
        assert (plan.method, plan.envelope) == ("rejection", "chamber")
    assert_stein_identity(js.spd.sample_r(make_key(), n, 10.0, 2000, beta=beta), 10.0, beta)


def test_impractical_rejection_raises_with_acceptance_rate():
    assert not js.spd.sampling_plan(32, 0.7).exact
    with pytest.raises(ValueError, match=r"acceptance rate is \d\.\de-\d+"):
        js.spd.sample_r(make_key(), 32, 0.7, method="rejection")


@pytest.mark.parametrize(("n", "beta"), [(6, 2), (9, 1), (64, 2)])
def test_transport_map_increases(n, beta):
    h = np.tile(np.linspace(0, 30 * n**0.5, 500), (n, 1))
    slopes = np.stack(transport._evaluate_basis(h, beta, np)[1])[:, 0]
    assert (transport._build_map_table(n, beta).values.T @ slopes).min() >= 1


@pytest.mark.parametrize(
    ("n", "dtype"), [(5, "float64"), (64, "float32"), (131, "float64"), (256, "float32")]
)
@pytest.mark.usefixtures("unoptimized")
def test_tridiagonal_eigenvalues_match_lapack(n, dtype, x64):
    rng = np.random.default_rng(n)
    diagonal, off_square = (
        rng.normal(size=(n, 16)),
        rng.gamma(np.arange(1, n) / 2, size=(16, n - 1)).T,
    )
    found = jax.jit(compute_eigenvalues)(diagonal.astype(dtype), off_square.astype(dtype))
    expected = np.stack(
        list(map(eigvalsh_tridiagonal, diagonal.T, off_square.T**0.5, strict=True)), 1
    )
    assert abs(found - expected).max() < 30 * np.finfo(dtype).eps * abs(expected).max()
