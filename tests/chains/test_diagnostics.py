"""R-hat and ESS, compared with ArviZ."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from jaxsample.chains import diagnose, diagnostics


@pytest.mark.parametrize("count", [301, 2000])
def test_diagnostics_match_arviz(count):
    noise = np.random.default_rng(count).normal(size=(4, count))
    slow, antithetic = (lfilter([1], [1, -correlation], noise) for correlation in (0.8, -0.3))
    chain = np.arange(4)[:, None]
    cases = [
        noise,
        slow,
        antithetic,
        slow.round(),
        np.exp(3 * slow),
        noise * 2**chain,
        noise + chain,
    ]
    cases += [1e9 + slow / 1e3, np.repeat(noise, 3, 1)[:, :count], lfilter([1], [1, -0.97], noise)]
    draws = np.stack(cases, -1)
    np.testing.assert_allclose(diagnostics.r_hat(draws), array_stats.rhat(draws, 0, 1), 1e-4)
    np.testing.assert_allclose(diagnostics.ess(draws), array_stats.ess(draws, 0, 1), 0.03)
    even = draws[:, : count // 2 * 2]  # ArviZ takes its quantiles before it drops a middle draw
    tails = array_stats.ess(even, 0, 1, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(diagnostics.tail_ess(even), tails, 0.03)


def simulate_ar1(entry_count, correlation):
    noise = np.random.default_rng(0).standard_normal((4, 1100, entry_count), "float32")
    return lfilter(np.float32([1]), np.float32([1, -correlation]), noise, axis=1)[:, 100:]


@pytest.mark.slow
def test_large_converged_array_passes_and_failing_entries_are_named():
    effects = simulate_ar1(10_000, 0.8)  # an ESS of 440
    assert diagnose(effects).is_converged
    effects[0, :, 1] += 2
    effects[1, :, 4321] *= 4
    effects[:, :, 9999] += np.linspace(0, 8, 1000)
    weights = simulate_ar1(6, 0).reshape(4, 1000, 2, 3)
    weights[2, 7, 1, 2], weights[..., 0, 0] = np.nan, 5
    diagnosis = diagnose({"effects": effects, "layers": [{"w": weights}], "none": weights[..., :0]})
    paths = ["effects[1]", "effects[4321]", "effects[9999]", "layers[0].w[1, 2]"]
    assert sorted(entry.path for entry in diagnosis.failing) == paths and not diagnosis.is_converged
    assert (diagnosis.num_entries, diagnosis.num_failing, diagnosis.num_constant) == (10_006, 4, 1)
    assert "4 of 10,006" in str(diagnosis) and diagnosis.statistics.r_hat["layers"][0][
        "w"
    ].shape == (2, 3)


def test_slow_short_constant_and_discrete_draws():
    draws = simulate_ar1(3, 0)
    assert diagnose([draws > 0, draws > 2, draws + 1j * draws[::-1], draws[..., 0]]).is_converged
    assert diagnose(draws[:1]).is_converged
    assert diagnose(simulate_ar1(1, 0.97), "theta").failing[0].path == "theta[0]"
    for bad in (draws[:, :3], draws * 0, draws[:, :1].repeat(100, 1), draws + 1j * draws.cumsum(1)):
        assert not diagnose(bad).is_converged
    with pytest.raises(ValueError, match="chains, draws"):
        diagnose(draws[0, :, 0])
