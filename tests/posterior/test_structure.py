"""Hidden layers are found from the jaxpr of a loss. Nothing here compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsample.posterior.model.model import make_model
from jaxsample.posterior.model.structure import analyze_structure, trace_model

SHAPES = {"w": (3, 3), "b": (3,), "v": (3,), "offset": (), "scale": (), "tau": ()}
PARAMS = {name: np.ones(shape, "f") for name, shape in SHAPES.items()}


def find_layer_leaves(predict, data=np.ones((5, 3), "f")):  # noqa: B008
    def loss(p, x):
        return ((x[0] - predict(p, x)) / p["scale"]) ** 2 / 2 + jnp.log(p["scale"])

    model = make_model(loss, data, None, lambda p: -((p["w"] / p["tau"]) ** 2).sum())
    structure = analyze_structure(
        trace_model(model, PARAMS), [x.size for x in jax.tree.leaves(PARAMS)]
    )
    assert structure.is_network == any(structure.layer_leaves)
    assert structure.indexes_params == (predict is select_row)
    return {name for name, flag in zip(sorted(PARAMS), structure.layer_leaves, strict=True) if flag}


def select_row(p, x):
    return p["w"][x[0].astype(int)] @ p["v"]


def run_recurrent_layer(p, x):
    return lax.scan(lambda h, t: (jnp.tanh(h @ p["w"] + t * p["b"]), None), jnp.zeros(3), x)[0]


def run_forward_algorithm(p, x):
    def update(log_alpha, t):
        return jnp.log(jax.nn.softmax(log_alpha) @ p["w"]) - (t - p["b"]) ** 2, None

    return jax.nn.logsumexp(lax.scan(update, jnp.zeros(3), x)[0])


@pytest.mark.parametrize(
    "hidden",
    [
        lambda p, x: jax.nn.relu(x @ p["w"] + p["b"]),
        lambda p, x: jax.nn.leaky_relu(x @ p["w"] + p["b"]),
        lambda p, x: jax.nn.elu(x @ (p["tau"] * p["w"]) + p["b"]),
        lambda p, x: jnp.tanh(x @ p["w"]) * p["b"],
        run_recurrent_layer,
    ],
)
def test_layer_leaves_exclude_noise_and_prior_scales(hidden):
    leaves = find_layer_leaves(lambda p, x: hidden(p, x) @ p["v"] + p["offset"])
    assert leaves == {"w", "b", "v", "offset"}


@pytest.mark.parametrize(
    "predict",
    [
        lambda p, x: jnp.where(jnp.isnan(x), p["b"], x) @ p["v"],
        lambda p, x: jnp.where(x < 0, p["b"] @ p["w"], x) @ p["v"],
        select_row,
        lambda p, x: jnp.nan_to_num(x * p["b"]) @ p["v"],
        lambda p, x: jnp.sin(p["tau"] * x) @ p["v"],
        run_forward_algorithm,
    ],
)
def test_statistical_models_have_no_layers(predict):
    assert not find_layer_leaves(predict)


def test_analysis_accepts_tracers():
    def check_leaves(data, gain):
        leaves = find_layer_leaves(lambda p, x: jnp.tanh(gain * x @ p["w"]) @ p["v"], data)
        assert leaves == {"w", "v"}

    jax.eval_shape(check_leaves, np.ones((5, 3), "f"), 2.0)
