import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.spd._spectrum import slice as slice_module
from tests.support import assert_mean, assert_stein_identity, jit_unoptimized, make_key


def run_sweeps(r, sigma, beta, sweeps):
    def sweep(r, step_key):
        keys = jax.random.split(step_key, len(r))
        return jax.vmap(lambda k, x: js.slice_r(k, x, sigma, beta=beta))(keys, r)

    scan = jax.jit(lambda r, k: jax.lax.scan(sweep, r, jax.random.split(k, sweeps)))
    return jax.device_get(scan(r, make_key(5)))


@pytest.mark.parametrize(("n", "sigma", "beta"), [(1, 2, 1), (2, 8, 2), (3, 0.1, 1), (5, 1, 2)])
def test_sweeps_preserve_target_distribution(n, sigma, beta):
    start = np.asarray(
        jit_unoptimized(lambda k: js.spd.sample_r(k, n, sigma, 16_000, beta=beta))(make_key())
    )
    r, info = run_sweeps(start, sigma, beta, 4)
    assert_stein_identity(r, sigma, beta)
    assert_mean(r.sum(1) ** 2, n * sigma**2)
    assert (r != start).mean() > 0.999
    assert not info.num_exhausted.any()


def test_statistical_check_detects_wrong_density(monkeypatch):
    right = slice_module.compute_log_repulsion
    monkeypatch.setattr(slice_module, "compute_log_repulsion", lambda x: 0.9 * right(x))
    r, _ = run_sweeps(np.zeros((4000, 4)), 0.1, 1, 20)
    with pytest.raises(AssertionError):
        assert_stein_identity(r, 0.1, 1)


def test_chain_leaves_a_start_of_zero_density(x64):
    r, _ = run_sweeps(np.zeros((10_000, 3)), 0.5, 1, 20)
    assert r.dtype == jnp.float64
    assert_stein_identity(r, 0.5, 1)


@pytest.mark.parametrize(("n", "sigma", "method"), [(3, 0.1, "slice"), (28, 1.4, "auto")])
@pytest.mark.slow
def test_slice_method_matches_target_distribution(n, sigma, method):
    assert method == "slice" or js.spd.sampling_plan(n, sigma).method == "slice"
    r = np.asarray(js.spd.sample_r(make_key(), n, sigma, 200_000 // n**2, method=method))
    assert_stein_identity(r, sigma, 1)
    assert_mean(r.sum(1) ** 2, n * sigma**2)


@pytest.mark.usefixtures("unoptimized")
def test_exhausted_step_keeps_position_and_reports_count(monkeypatch):
    monkeypatch.setattr(slice_module, "_MAX_ROUNDS", 0)
    start = jnp.arange(7.0)
    r, info = js.slice_r(make_key(), start, 1.0)
    np.testing.assert_array_equal(r, start)
    assert info.num_exhausted == 7
