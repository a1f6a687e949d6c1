"""What every `Kernel` must satisfy. A new kernel needs one line in `KERNELS`."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import posterior
from jaxsample._core.pytree import replace_unchecked
from tests.models import PRIOR, Y, skewed_loss
from tests.posterior.test_momentum import GRID, LOG_POSTERIOR, WEIGHT, build_kernel
from tests.support import assert_chain_moments, compute_grid_moments, make_key


def build_csmala():
    settings = {"inverse_temperature": WEIGHT * len(Y), "rho": 0.7, "zeta": 0.5, "step_size": 0.8}
    return js.CsMALA(skewed_loss, Y, log_prior=PRIOR, **settings)


def build_hmc():
    kernel = build_kernel()
    parameters = kernel.parameters._make(
        [*jax.tree.map(lambda x: x[0], kernel.parameters[:2]), *kernel.parameters[2:]]
    )
    return replace_unchecked(kernel, parameters=parameters)


KERNELS = {"csmala": build_csmala, "hmc": build_hmc}


@pytest.mark.parametrize("name", KERNELS)
def test_step_preserves_the_types_of_the_state_under_vmap(name):
    kernel = KERNELS[name]()

    def take_step(key):
        state = kernel.init(np.float32(0.3), key)
        following, _ = kernel.step(key, state)
        return state, following, kernel.compute_log_weight(following)

    first, second, log_weight = jax.eval_shape(jax.vmap(take_step), jax.random.split(make_key(), 3))
    assert jax.tree.structure(first) == jax.tree.structure(second) and log_weight.shape == (3,)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(first)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(second)
    ]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_delayed_acceptance_samples_the_posterior(name):
    sampler = posterior.ExactSampler(KERNELS[name](), 3)
    options = {"num_chains": 128, "num_warmup": 100, "devices": jax.devices()[:1]}
    result = js.run(make_key(), sampler, 0.3, num_draws=2500, **options)
    assert 0.2 < result.stats["is_accepted"].mean() < 0.99 and result.acceptance_rate.min() > 0.1
    assert_chain_moments(result.draws, *compute_grid_moments(GRID, LOG_POSTERIOR))
