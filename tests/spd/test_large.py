"""Sizes above 256, where the tables, the sums and the layouts differ from those for small n."""

import numpy as np
import pytest
from scipy import special, stats

import jaxsample as js
from jaxsample import spd
from tests.support import (
    assert_distribution,
    assert_mean,
    assert_stein_identity,
    compute_log_map,
    make_key,
    make_random_spd,
)


@pytest.mark.parametrize("n", [306, 1023])
def test_normalizer_matches_well_conditioned_pfaffian(n):
    sigmas, k = np.array([1.0, 2.0, 5.0]), np.arange(1, n + 1)
    found = spd.log_normalizer(n, sigmas)
    for sigma, log_z in zip(sigmas, found, strict=True):
        skew = np.pad(special.erf((k - k[:, None]) * sigma / 2), (0, n % 2))
        skew[:n, n:], skew[n:, :n] = 1, -1
        expected = (
            special.gammaln(n + 1)
            + n / 2 * np.log(2 * np.pi * sigma**2)
            + sigma**2 * n * (n * n - 1) / 24
            + np.linalg.slogdet(skew)[1] / 2
            + n * (n - 1) / 4 * np.log(2 * np.pi)
            - (special.gammaln(1 + k / 2) - special.gammaln(1.5)).sum()
        )
        assert log_z == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
def test_spectra_follow_the_distribution_at_the_largest_size():
    n, sigma = 1024, 3 / 32
    assert spd.sampling_plan(n, sigma).method == "transport"
    r = np.asarray(spd.sample_r(make_key(), n, sigma, 32), float)
    assert_stein_identity(r, sigma, 1)
    low, high = spd.log_normalizer(n, sigma * np.array([1 - 1e-5, 1 + 1e-5]))
    assert_mean((r**2).sum(1), sigma**2 * (high - low) / 2e-5)


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_draws_and_fit_at_306_channels():
    n, sigma, mean = 306, 306**-0.5, make_random_spd(306)
    x = js.sample_gaussian(make_key(), mean, sigma, 24)
    r, vectors = np.linalg.eigh(compute_log_map(x, mean))
    assert_stein_identity(r, sigma, 1)
    for row in (0, 150, -1):
        assert_distribution(vectors[:, row].ravel() ** 2, stats.beta(1 / 2, (n - 1) / 2).cdf)
    np.testing.assert_allclose(spd.distance(x[:2], mean), np.linalg.norm(r[:2], axis=1))
    center, fitted = spd.fit(x[:4])
    assert abs(compute_log_map(x[:4], center).mean(0)).max() < 1e-8
    low, best, high = (spd.log_prob(x[:4], center, fitted * k).sum() for k in (0.998, 1, 1.002))
    assert best > max(low, high)
