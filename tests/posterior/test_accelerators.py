"""The branches for GPUs and TPUs: run on a CPU, lowered for both, and sized to fit in memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core import compilation, footprint
from jaxsample._core.backend import simulate_accelerator
from jaxsample._core.checks import is_traced
from jaxsample.chains.core import PartitionedTree, StepRange, advance_chains, init_chains
from jaxsample.posterior.adaptation import empirical_fisher
from jaxsample.posterior.kernels.hmc import HMC, HMCParameters, TrajectoryDistribution
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.step_size import StepSizeTarget
from jaxsample.posterior.kernels.tuned import TunedSampler
from jaxsample.posterior.model.layout import Layout, flatten_model
from jaxsample.posterior.model.model import Model, as_tree_function
from jaxsample.posterior.planning import batch_design
from jaxsample.posterior.predictions import blocks
from jaxsample.posterior.surrogate.batches import choose_block_size
from jaxsample.posterior.surrogate.control_variates import ControlVariate
from jaxsample.posterior.surrogate.energy import Surrogate
from tests.models import (
    PRIOR,
    assert_moments_close,
    logistic_loss,
    make_rare_feature_problem,
    sample_on_one_device,
)
from tests.support import make_key


@pytest.fixture(scope="module", autouse=True)
def accelerator():
    with simulate_accelerator():
        yield


@pytest.mark.slow
def test_default_call_is_correct_in_small_memory_and_lowers_without_64_bits(monkeypatch):
    programs, call = {}, compilation.BoundedJit.__call__

    def record_call(self, *args, **kwargs):
        if not is_traced(args):
            programs[self.__name__, jax.tree.structure(args)] = self, args, kwargs
        return call(self, *args, **kwargs)

    monkeypatch.setattr(compilation.BoundedJit, "__call__", record_call)
    monkeypatch.setattr(footprint, "get_device_bytes", lambda: 4e6)
    data, mean, variance = make_rare_feature_problem()
    result = sample_on_one_device(logistic_loss, np.zeros(1), data, PRIOR, rho=0.02)
    assert_moments_close(result.draws, mean, variance)
    assert (
        result.sampler.kernel.surrogate.model.sized(np.zeros(1), 4).limit_row_count(20_001) < 20_001
    )

    assert {"_advance_chains", "expand_energy", "compute_residual_columns"} <= {
        name for name, _ in programs
    }
    for function, args, kwargs in list(programs.values()):
        traced = function.trace(*args, **kwargs)
        assert not re.search(r"\b([fiu]64|c128)\[", str(traced.jaxpr))
        for platform in ("cuda", "tpu"):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert not re.search(r"[<x]f64>|callback", text)


def compute_logits(params, image):
    x = image[None]
    for kernel in params["kernels"]:
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jnp.tanh(x).reshape(1, len(x[0]) // 2, 2, len(x[0]) // 2, 2, -1).mean((2, 4))
    return x.ravel() @ params["dense"]


def cross_entropy(params, example):
    return -jax.nn.log_softmax(compute_logits(params, example[0]))[example[1]]


@pytest.mark.slow
def test_a_convolutional_network_on_50_000_images_fits_in_8_gb(monkeypatch):
    def make_spec(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype)

    def compute_gigabytes(lowered):
        usage = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
        own = usage.temp_size_in_bytes + usage.output_size_in_bytes
        return (usage.argument_size_in_bytes + own) / 1e9

    n, one = 50_000, np.float32(1)
    params = {
        "kernels": [make_spec(3, 3, 1, 16), make_spec(3, 3, 16, 32)],
        "dense": make_spec(1568, 10),
    }
    layout, data = Layout.of(params), (make_spec(n, 28, 28, 1), make_spec(n, dtype="int32"))
    original = Model(as_tree_function("loss_fn", cross_entropy), data, one * n, PRIOR)
    model, size = flatten_model(original, layout), layout.size
    variate = ControlVariate("average", losses=make_spec(n))
    assert size > 20_000

    def lower_chains(shared_checks, **settings):
        """Lower the sampling loop of four chains."""
        mass_matrix = MassMatrix(np.ones((4, size), "float32"))
        parameters = HMCParameters(
            np.ones(4, "float32"), mass_matrix, TrajectoryDistribution(*[one] * 6)
        )
        kernel = HMC(Surrogate(model, one / 5, None, variate, **settings), layout, parameters)
        sampler = TunedSampler(
            kernel, np.int32(1), StepSizeTarget(one, one), one, None, shared_checks
        )
        leaves, structure = jax.tree.flatten((sampler, None))
        program = PartitionedTree(leaves, (None,) * len(leaves), structure)
        positions = layout.tree(np.zeros((4, size)))
        carry = init_chains.trace(program, make_key(), positions, np.arange(4)).out_info
        return advance_chains.lower(
            program, make_key(), carry, np.arange(4), StepRange(0, 1, 0, 1), 8
        )

    points = make_spec(3, batch_design.NUM_POINTS // 2, size)
    programs = {
        "all the data": lower_chains(1, is_full_batch=True),
        "batches and shared checks": lower_chains(32, block_size=choose_block_size(n / 5)),
        "residuals": batch_design.compute_residual_columns.lower(
            model, variate, make_spec(4, size), points
        ),
        "curvature": empirical_fisher.compute_fisher_products.lower(
            model, make_spec(size), make_spec(72, size)
        ),
    }
    usage = {name: compute_gigabytes(program) for name, program in programs.items()}
    assert max(usage.values()) < 4, usage
    assert usage["all the data"] > 0.5  # and the blocks are not needlessly small

    monkeypatch.setattr(footprint, "get_device_bytes", lambda: 1e15)
    jax.clear_caches()
    assert compute_gigabytes(lower_chains(1, is_full_batch=True)) > 8


def test_prediction_blocks_fit_in_device_memory(monkeypatch):
    monkeypatch.setattr(footprint, "get_device_bytes", lambda: 1e6)
    x, draws = np.linspace(0, 1, 500), np.ones((1, 2, 1000))

    def predict(w, x):
        return jnp.sort(w * x).sum()

    sizes = [
        block["f"].shape[1] for block in blocks.generate_prediction_blocks({"f": predict}, draws, x)
    ]
    assert sum(sizes) == len(x) and max(sizes) * 4000 < 1e6 / 4
    np.testing.assert_allclose(js.posterior.predictive(predict, draws, x).mean, 1000 * x, rtol=1e-4)
