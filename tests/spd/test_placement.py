"""Every public call under a user's mesh, and on the branches that a GPU or TPU takes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxsample as js
from jaxsample import spd
from jaxsample._core.backend import simulate_accelerator
from jaxsample.interop import _numpy_draws
from jaxsample.interop import pyriemann as drop_in
from jaxsample.spd._engine import dispatch
from tests.support import jit_unoptimized, make_key, make_random_spd

pytestmark = pytest.mark.usefixtures("unoptimized")

X = np.stack([make_random_spd(2, seed=seed) for seed in range(8)]).astype("float32")
COV = np.eye(3, dtype="float32") / 10

CALLS = {
    "sample_gaussian": lambda k, x: js.sample_gaussian(k, x, np.linspace(0.2, 0.5, len(x))),
    "sample_wrapped": lambda k, x: spd.sample_wrapped(k, x, COV),
    "log_prob": lambda k, x: spd.log_prob(x, X[0], x[:, 0, 0]),
    "wrapped_log_prob": lambda k, x: spd.wrapped_log_prob(x, X[0], COV),
    "fit_wrapped": lambda k, x: spd.fit_wrapped(x),
    # The rest share those kernels, so they are traced and lowered but not compiled.
    "sample_factored": lambda k, x: spd.sample_factored(k, x, 0.5),
    "sample_r": lambda k, x: spd.sample_r(k, 3, x[:, 0, 0]),
    "slice_r": lambda k, x: js.slice_r(k, x.sum(0)[0], 1.0),
    "maps": lambda k, x: (spd.exp_map(spd.log_map(x, X[0]), x), spd.distance(x, X[0])),
    "fit": lambda k, x: spd.fit(x, x[:, 0, 0]),
    "gradient": lambda k, x: jax.grad(lambda x: spd.log_prob(x, X[0], 1.0).sum())(x),
    "Mixture": lambda k, x: (
        (mixture := spd.Mixture([0.5, 0.5], X[:2], covs=[COV, COV])).sample(k, 4),
        mixture.responsibilities(x),
    ),
}
COMPILED = list(CALLS)[:5]


def combine_calls(names):
    return lambda k, x: [CALLS[name](k, x) for name in names]


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-4, 2e-5), found, expected)


@pytest.fixture
def expected(unoptimized):
    return combine_calls(COMPILED)(make_key(), X)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_calls_on_sharded_matrices_under_a_mesh(kind, expected):
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "other"), (kind, kind))):
        x = jax.device_put(X, jax.P("rows"))
        if kind == AxisType.Explicit:
            assert_close(jit_unoptimized(combine_calls(COMPILED))(make_key(), x), expected)
        else:
            assert_close(combine_calls(COMPILED[2:])(make_key(), x), expected[2:])
        jax.jit(combine_calls(list(CALLS)[5:])).lower(make_key(), x)
        jax.jit(lambda k: js.rejection_r2(k, 1.0, 4)).lower(make_key())
        jax.jit(lambda k: spd.sample_r(k, 2, 1.0, 8, devices=jax.devices())).lower(make_key())


@pytest.mark.slow
def test_accelerator_paths_match_cpu_and_lower_without_float64(expected):
    with simulate_accelerator():
        assert_close(jit_unoptimized(combine_calls(COMPILED))(make_key(), X), expected)
        large = jax.ShapeDtypeStruct((40, 70, 70), "float32")

        def program(k, x, large):
            return combine_calls(CALLS)(k, x), js.sample_gaussian(k, large, 0.1), spd.fit(large)

        text = jax.export.export(jax.jit(program), platforms=["cuda", "tpu"])(make_key(), X, large)
    assert not re.search(r"\bf64\b|xf64|callback", text.mlir_module())


def test_float64_moves_to_the_cpu_where_the_default_device_has_none(monkeypatch):
    """Another CPU device plays the TPU."""
    indices, chunk = [], _numpy_draws._draw_gaussian_chunk

    def spy(*arguments, **named):
        indices.extend(jnp.zeros(1).devices())
        return chunk(*arguments, **named)

    monkeypatch.setattr(dispatch, "has_float64", lambda: False)
    monkeypatch.setattr(_numpy_draws, "_draw_gaussian_chunk", spy)
    with jax.default_device(jax.devices()[1]):
        assert drop_in.sample_gaussian(3, np.eye(2), 1.0).dtype == np.float64
    assert indices == jax.devices()[:1]
