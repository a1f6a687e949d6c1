"""Which coordinates the bijector maps, and its algebra. Nothing here samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

from benchmarks.models import MODELS
from benchmarks.models.funnels import HIERARCHIES
from jaxsample.posterior.model.layout import flatten_model
from jaxsample.posterior.planning.problem import prepare_problem
from jaxsample.posterior.reparameterization.bijector import Bijector
from jaxsample.posterior.reparameterization.hierarchy import Sites
from jaxsample.posterior.reparameterization.tails import TailMap
from tests.support import jit_unoptimized, make_key, record_compilations


def plan_model(loss, params, data, prior):
    problem = prepare_problem(make_key(), loss, params, data, prior)
    return flatten_model(problem.model, problem.config.layout), problem


def plan_prior(compute_effect_density):
    def prior(p):
        return compute_effect_density(p["x"], p["mean"], jnp.exp(p["u"])).sum() - p["mean"] ** 2

    return plan_model(lambda p, y: y, {"mean": 0.0, "u": 0.0, "x": np.zeros(40)}, np.ones(1), prior)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("funnel_100", [99]), ("correlated_slopes", [6, 6]), ("nested_factors", [30, 10])],
)
def test_gaussian_effects_become_standard_normal_without_data(name, counts):
    model, problem = plan_model(*HIERARCHIES[name](True)[:4])
    layout, (hierarchy, sites) = problem.config.layout, problem.bijector_plan.initial.effects
    assert np.bincount(hierarchy.rounds[hierarchy.rounds >= 0]).tolist() == counts
    bijector = Bijector(
        problem.bijector_plan.initial.effects._replace(sites=sites._replace(is_enabled=np.True_))
    )
    effects = hierarchy.list_coordinates(layout)[hierarchy.rounds >= 0]
    z = np.random.default_rng(0).normal(size=layout.size).astype("f")
    compute_gradient = jax.grad(lambda z, map: model.prior_energy(map.apply(model, layout, z)[0]))
    gradient = jit_unoptimized(compute_gradient)(z, bijector.cast(layout.dtype))
    np.testing.assert_allclose(gradient[effects], z[effects], atol=1e-3)


PLANS = {
    "nested": lambda: plan_model(*HIERARCHIES["nested_factors"](True)[:4]),
    "local scales": lambda: plan_model(*HIERARCHIES["horseshoe"](False)[:4]),
    "Laplace": lambda: plan_prior(stats.laplace.logpdf),
}


@pytest.mark.parametrize("name", PLANS)
def test_random_bijector_has_its_inverse_and_log_jacobian(name):
    (model, problem), rng = PLANS[name](), np.random.default_rng(0)
    layout, (initial, deferred) = problem.config.layout, problem.bijector_plan
    effects = deferred or initial.effects
    sites = Sites(*(rng.uniform(0.1, 0.4, x.shape) for x in effects.sites[:-1]), np.True_)
    tails = TailMap(*rng.uniform(0.5, 1, (2, layout.size)), rng.random((2, layout.size)) < 0.3)
    bijector = Bijector(effects._replace(sites=sites), tails).cast(layout.dtype)

    @jit_unoptimized
    def evaluate(bijector, z):
        x, log_jacobian = bijector.apply(model, layout, z)
        jacobian = jax.jacfwd(lambda z: bijector.apply(model, layout, z)[0])(z)
        return bijector.invert(model, layout, x), log_jacobian, jacobian

    z = rng.uniform(-1, 1, layout.size).astype("f")
    inverse, log_jacobian, jacobian = evaluate(bijector, z)
    np.testing.assert_allclose(inverse, z, atol=1e-3)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-3)


def test_factors_that_the_data_nests_are_ordered_and_crossed_ones_are_not():
    classes = np.arange(120) % 24
    levels = {"class": classes, "school": classes // 4, "city": classes // 8}
    levels["rater"] = np.arange(120) % 5

    def loss(p, row):
        return jax.nn.softplus(sum(jnp.exp(p["u"]) * p[name][row[name]] for name in row))

    params = {name: np.zeros(index.max() + 1) for name, index in levels.items()} | {"u": 0.0}
    problem = plan_model(loss, params, levels, None)[1]
    hierarchy = problem.bijector_plan.deferred.hierarchy
    assert hierarchy.rounds.tolist() == [2] * 3 + [0] * 24 + [0] * 5 + [1] * 6  # in sorted order
    np.testing.assert_array_equal(
        hierarchy.ancestors[:, 3:27], [32 + classes[:24] // 4, classes[:24] // 8]
    )
    np.testing.assert_array_equal(hierarchy.ancestors[:, 27:32], [np.arange(27, 32)] * 2)
    assert problem.config.structure.indexes_params


def test_student_t_effects_are_expanded_at_their_location():
    problem = plan_prior(lambda x, mean, scale: stats.t.logpdf(x, 4, mean, scale))[1]
    assert problem.bijector_plan.initial.effects.hierarchy.locations.tolist() == [0] * 40


def test_a_random_walk_gets_no_bijector():
    plan = plan_prior(lambda x, mean, scale: stats.norm.logpdf(x[1:], x[:-1], scale))[
        1
    ].bijector_plan
    assert plan == (None, None)


@pytest.mark.parametrize("name", ["horseshoe", "gaussian_process"])
def test_scales_that_are_not_log_linear_get_no_bijector(name):
    assert plan_model(*MODELS[name]()[:4])[1].bijector_plan == (None, None)


def test_planning_compiles_nothing_for_a_prior_with_fixed_scales():
    with record_compilations() as compilations:
        plan = plan_prior(lambda x, mean, scale: -((x - mean) ** 2) - scale)[1].bijector_plan
    assert plan == (None, None)
    assert not any("derivatives" in str(details) for details in compilations)
