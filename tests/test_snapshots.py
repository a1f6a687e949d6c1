"""A call computes with what its functions compute now, and an unchanged model compiles nothing."""

import dataclasses
import pickle
from types import SimpleNamespace

import blackjax
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from jax.sharding import PartitionSpec
from jax.tree_util import Partial

import jaxsample as js
from jaxsample._core.jaxprs import iterate_equations
from jaxsample._core.snapshots import snapshot_function
from jaxsample.interop.optax import metropolis
from tests.models import Y, sample_on_one_device
from tests.support import make_key, record_compilations

pytestmark = pytest.mark.usefixtures("unoptimized")
X = np.ones(2, np.float32)
ONE_DEVICE = {"devices": jax.devices()[:1]}


def call_with_callback(x, scale):
    return scale * jax.pure_callback(lambda y: y, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def call_with_custom_jvp(x, scale):
    function = jax.custom_jvp(lambda y: y * scale)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0] * scale))
    return function(x)


def call_with_custom_vjp(x, scale):
    function = jax.custom_vjp(lambda y: y * scale)
    function.defvjp(lambda y: (y * scale, None), lambda _, cotangent: (cotangent * scale,))
    return function(x)


MULTIPLICATIONS = {
    "product": lambda x, scale: jax.nn.relu(x) * scale,
    "scan": lambda x, scale: jax.lax.scan(lambda y, _: (y * scale, None), x, length=1)[0],
    "jit": lambda x, scale: jax.jit(lambda y: y * scale)(x),
    "odeint": lambda x, scale: odeint(lambda y, t: x * scale, 0 * x, jnp.arange(2.0))[1],
    "callback": call_with_callback,
    "custom_jvp": call_with_custom_jvp,
    "custom_vjp": call_with_custom_vjp,
}


@pytest.mark.parametrize("name", MULTIPLICATIONS)
def test_snapshot_keeps_values_and_survives_pickling(name):
    settings = SimpleNamespace(scale=2.0)

    def function(x):
        return MULTIPLICATIONS[name](x, settings.scale)

    first, repeated = snapshot_function(function, X), snapshot_function(function, X)
    settings.scale = 3.0
    second = snapshot_function(function, X)
    assert jax.tree.structure(first) == jax.tree.structure(repeated) != jax.tree.structure(second)
    np.testing.assert_allclose(jax.jit(lambda: (first(X), second(X)))(), [2 * X, 3 * X], 1e-5)
    if name not in ("odeint", "jit"):
        np.testing.assert_allclose(pickle.loads(cloudpickle.dumps(first))(X), 2 * X)


@pytest.mark.parametrize("name", ["product", "scan"])
@pytest.mark.parametrize("scale", [np.ones(2), np.ones(2, np.float32), np.array(1.0)], ids=repr)
def test_snapshot_copies_arrays(name, scale):
    def function(x):
        return MULTIPLICATIONS[name](x, scale)

    scale = scale.copy()
    first = snapshot_function(function, X)
    scale += 1
    np.testing.assert_array_equal([first(X), snapshot_function(function, X)(X)], [X, 2 * X])


def test_changed_derivative_rule_changes_the_structure():
    def snapshot_with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jax.tree.structure(snapshot_function(function, X))

    assert snapshot_with_slope(1.0) == snapshot_with_slope(1.0) != snapshot_with_slope(2.0)


def test_partial_arguments_remain_leaves():
    first, second = (snapshot_function(Partial(jnp.multiply, x), X) for x in (2.0, 3.0))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jax.tree.leaves(second) == [3.0]


def test_closed_over_tracers_become_leaves():
    apply = jax.jit(lambda function, x: function(x))

    def compute(scale):
        snapshot = snapshot_function(lambda x: x * scale * X, X)
        assert len(jax.tree.leaves(snapshot)) == 1
        return apply(snapshot, X * scale)

    scales, mesh = jnp.arange(4.0), jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    spec = PartitionSpec("i")
    sharded = jax.shard_map(jax.vmap(compute), mesh=mesh, in_specs=spec, out_specs=spec)
    for function in jax.vmap(compute), jax.jit(jax.vmap(compute)), jax.pmap(compute), sharded:
        np.testing.assert_array_equal(function(scales)[:, 0], [0, 1, 4, 9])


def test_other_shapes_are_traced_only_while_the_function_is_unchanged():
    settings = SimpleNamespace(scale=2.0)
    snapshot = snapshot_function(lambda x: x * settings.scale, X)
    assert snapshot(np.ones(3)).tolist() == [2, 2, 2]
    settings.scale = 3.0
    assert snapshot(np.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="has changed since"):
        snapshot(np.ones(4))


@pytest.fixture
def model():
    """A location model whose functions read a mutable offset."""
    offset = np.zeros(())
    return SimpleNamespace(offset=offset, loss=lambda m, y: (m - y - offset) ** 2 / 2)


def test_sample_posterior_reads_mutated_state_and_earlier_results_do_not(model):
    def fit():
        options = {"num_chains": 1, "num_draws": 500}
        return sample_on_one_device(model.loss, lambda key: model.offset + 0.0, Y, None, **options)

    first = fit()
    with record_compilations() as compilations:
        np.testing.assert_array_equal(fit().draws, first.draws)
    assert not compilations
    model.offset += 10
    assert abs(first.draws.mean() - Y.mean()) < 0.1
    assert abs(fit().draws.mean() - Y.mean() - 10) < 0.1
    expected = -((first.draws[..., None] - Y) ** 2) / 2
    for result in first, pickle.loads(pickle.dumps(first)):
        np.testing.assert_allclose(result.log_likelihood()["data"], expected, atol=1e-4)
        later = js.run(make_key(), result.sampler, 0.0, num_draws=500, **ONE_DEVICE)
        assert abs(later.draws.mean() - Y.mean()) < 0.1


def test_csmala_reads_its_functions_at_init(model):
    sampler = js.posterior.mala(model.loss, Y, inverse_temperature=20, step_size=1.0)

    def get_last_position(sampler, state):
        for step_key in jax.random.split(make_key(), 20):
            state, _ = js.csmala_step(step_key, state, sampler)
        return state.position

    state = sampler.init(1.0, make_key())
    assert abs(get_last_position(sampler, state) - Y.mean()) < 1
    with record_compilations() as compilations:
        get_last_position(dataclasses.replace(sampler, step_size=0.5), state)
    assert not compilations
    model.offset += 2
    assert abs(get_last_position(sampler, state) - Y.mean()) < 1
    assert abs(get_last_position(sampler, sampler.init(3.0, make_key())) - Y.mean() - 2) < 1


@pytest.mark.parametrize("run", [js.run, js.chains.run_pure])
def test_run_reads_mutated_state_of_sampler_and_transform(run):
    center = np.zeros(1)
    sampler = blackjax.mala(lambda x: -jnp.sum((x - center) ** 2) * 50, 0.005)

    def get_means():
        options = {"num_draws": 50, "num_warmup": 50, "transform": lambda x: (x[0], center[0])}
        return np.mean(
            run(make_key(), sampler, jnp.zeros(1), **options, **ONE_DEVICE).draws, (1, 2)
        )

    np.testing.assert_allclose(get_means(), 0, atol=0.1)
    with record_compilations() as compilations:
        get_means()
    assert not compilations
    center += 1
    np.testing.assert_allclose(get_means(), 1, atol=0.1)


def test_a_checkpoint_rejects_a_changed_global(model, tmp_path):
    kernel = js.posterior.mala(model.loss, Y, inverse_temperature=20, step_size=1.0)
    js.run(make_key(), kernel, 1.0, num_draws=20, checkpoint=tmp_path, **ONE_DEVICE)
    model.offset += 1
    with pytest.raises(js.chains.CheckpointError, match="the model"):
        js.run(make_key(), kernel, 1.0, num_draws=40, checkpoint=tmp_path, **ONE_DEVICE)


BATCH, SETTINGS = np.ones(2, bool), {"inverse_temperature": 2, "rho": np.exp(-1)}
DRAWS, posterior = np.ones((1, 2), np.float32), js.posterior
LINEAR_CALLS = {
    "control_variate": lambda f: posterior.control_variate("constant", f, 1.0, X).mean_loss,
    "corrected_risk": lambda f: posterior.corrected_risk(f, 1.0, X, BATCH, zeta=0, **SETTINGS),
    "uncorrected_risk": lambda f: posterior.uncorrected_risk(f, 1.0, X, BATCH, rho=1),
    "balanced_zeta": lambda f: posterior.balanced_zeta(f, 1.0, X, **SETTINGS),
    "predictive": lambda f: posterior.predictive(f, DRAWS, X).mean,
    "log_predictive_density": lambda f: -posterior.log_predictive_density(f, DRAWS, X),
    "squared_loss": lambda f: (
        (-posterior.log_predictive_density(posterior.squared_loss(f), DRAWS, (X, 0 * X))) ** 0.5
    ),
    "surrogate_log_density": lambda f: (
        -posterior.mala(f, X, inverse_temperature=1, step_size=1).surrogate_log_density(1.0)
    ),
}


@pytest.mark.parametrize("name", LINEAR_CALLS)
def test_other_calls_read_mutated_state(name):
    scale = np.ones(1)

    def function(w, x):
        return (w * x * scale)[0]

    np.testing.assert_allclose(LINEAR_CALLS[name](function), 1, 1e-5)
    scale += 1
    np.testing.assert_allclose(LINEAR_CALLS[name](function), 2, 1e-5)


def test_metropolis_checks_the_current_schedule():
    settings = SimpleNamespace(rate=0.0)
    optimizer = optax.sgd(lambda step: settings.rate)
    sampler = metropolis(make_key(), optimizer, inverse_temperature=1, noise_scale=1)
    with pytest.raises(ValueError, match="no drift"):
        sampler.init(X)
    settings.rate = 0.1
    assert sampler.init(X).step == 0


def test_exact_sampler_reads_its_functions_at_init(model):
    kernel = js.posterior.smala(model.loss, Y, inverse_temperature=1, rho=0.5, step_size=0.1)
    sampler = js.posterior.ExactSampler(kernel, 1)
    first = sampler.init(1.0, make_key()).log_weight
    model.offset += 2
    np.testing.assert_allclose(sampler.init(3.0, make_key()).log_weight, first, 1e-4)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("subscripts", ["j,j->", "ij,j->i", "ij,ij->i", "ji,j->i"])
def test_products_keep_their_values_and_put_chains_first(wrap, subscripts):
    rng, sizes = np.random.default_rng(0), {"i": 3, "j": 4}
    x_axes, w_axes = subscripts.split("->")[0].split(",")
    x = rng.normal(size=(7, *map(sizes.get, x_axes))).astype("f")
    w = rng.normal(size=(2, *map(sizes.get, w_axes))).astype("f")
    contracted = (x_axes.index("j"),), (w_axes.index("j"),)
    batched = ((0,), (0,)) if "i" in w_axes else ((), ())
    product = wrap(lambda w, x: jax.lax.dot_general(x, w, (contracted, batched)))

    def map_chains_and_rows(function):
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))

    mapped = map_chains_and_rows(snapshot_function(product, w[0], x[0]))
    np.testing.assert_allclose(mapped(w, x), map_chains_and_rows(product)(w, x), atol=1e-5)
    equations = (item[0] for item in iterate_equations(jax.make_jaxpr(mapped)(w, x)))
    (shape,) = (x.outvars[0].aval.shape for x in equations if x.primitive.name == "dot_general")
    assert shape.index(len(w)) < shape.index(len(x))
