import sys

import blackjax
import jax
import jax.numpy as jnp
import matplotlib
import pytest

import jaxsample as js
from tests.models import build_location_sampler, compute_location_posterior
from tests.support import assert_chain_moments, make_key


@pytest.mark.slow
def test_our_samplers_run_under_blackjax():
    def chain(key, sampler):
        return blackjax.util.run_inference_algorithm(key, sampler, 1500, initial_position=1.0)[1][
            0
        ].position

    for sampler in (
        build_location_sampler(rho=1),
        js.posterior.ExactSampler(build_location_sampler(), 5),
    ):
        draws = jax.vmap(chain, (0, None))(jax.random.split(make_key(), 128), sampler)
        assert_chain_moments(draws[:, 50:], *compute_location_posterior(8))


@pytest.mark.slow
def test_blackjax_samplers_run_under_ours_and_convert_to_arviz():
    import arviz

    def log_density(params):
        return -(params["layers"][0]["w"] ** 2).sum() / 2 - (params["bias"] - 3) ** 2 / 8

    start = {"layers": [{"w": jnp.zeros(2)}], "bias": 0.0}
    nuts = blackjax.nuts(log_density, 0.7, jnp.ones(3))
    result = js.run(make_key(), nuts, start, num_draws=3000, num_chains=64, num_warmup=50)
    assert_chain_moments(result.draws["bias"], 3, 4)

    tree = result.to_arviz()
    assert dict(tree.posterior.sizes) == {"chain": 64, "draw": 3000, "layers.0.w_dim_0": 2}
    assert (
        not tree.sample_stats["diverging"].any()
        and tree.sample_stats["acceptance_rate"].mean() > 0.6
    )
    matplotlib.use("Agg")
    assert arviz.plot_trace(tree.isel(chain=slice(2), draw=slice(50))) is not None


def test_a_missing_extra_names_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[checkpoint\]"'):
        js.run(make_key(), build_location_sampler(), 1.0, num_draws=1, checkpoint=tmp_path)
