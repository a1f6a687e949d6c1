"""A NumPyro model's loss and prior add up to NumPyro's own potential, split by rows or not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

from jaxsample.interop.numpyro import RiemannianGaussian
from tests.interop.numpyro_support import build_target, compute_energy
from tests.support import make_random_spd, record_compilations

pytestmark = pytest.mark.usefixtures("unoptimized")

N = 1500  # enough for the data to count as large
RNG = np.random.default_rng(0)
X, Y = RNG.normal(1, 1, (N, 3)), RNG.normal(size=N)
GROUP, COUNTS, WEIGHTS = RNG.integers(0, 5, N), RNG.poisson(2.0, N), RNG.uniform(0.5, 2, N)


def sample_linear_predictor(x):
    return x @ sample("w", dist.Normal().expand([3]).to_event(1))


def observe(mean, y, size=None):
    scale = sample("scale", dist.HalfNormal(2.0))
    with plate("rows", size or len(y)):
        sample("y", dist.Normal(mean, scale), obs=y)


def regression(x, y):
    observe(numpyro.deterministic("mean", sample_linear_predictor(x)), y)


def given_size(size, table):
    observe(sample_linear_predictor(table["x"]), table["y"], size)


def rows_last(x, y):
    observe(sample_linear_predictor(x.T), y)


def weighted_and_masked(x, y, weights):
    mean = sample_linear_predictor(x)
    with plate("rows", len(y)), handlers.scale(scale=weights), handlers.mask(mask=~jnp.isnan(y)):
        sample("y", dist.Normal(mean), obs=y)


def several_sites(x, y, counts):
    mean = sample_linear_predictor(x)
    factor("penalty", -(sample("spare", dist.Exponential()) ** 2))
    sample("total", dist.Normal(mean.mean()), obs=0.3)
    with plate("rows", len(y)):
        sample("y", dist.StudentT(3, mean), obs=y)
        sample("counts", dist.Poisson(jnp.exp(mean / 4)), obs=counts)
        factor("small", -abs(mean))


@handlers.reparam(config={"effect": LocScaleReparam(0)})
def grouped(group, y):
    scale_of_effects = sample("scale_of_effects", dist.Uniform(0, 2 * jnp.std(y)))
    with plate("groups", 5):
        effect = sample("effect", dist.Normal(0, scale_of_effects))
    observe(effect[group], y)


def grouped_with_data_in_a_prior(group, y):
    with plate("groups", 5):
        effect = sample("effect", dist.Normal(jnp.mean(y), jnp.std(y)))
    observe(effect[group], y)


def nested_plates(x):
    with plate("columns", 3):
        center = sample("center", dist.Normal())
        with plate("rows", len(x)):
            sample("x", dist.Normal(center), obs=x)


def constrained(x, group):
    probabilities = sample("probabilities", dist.Dirichlet(np.ones(5)))
    ordered = dist.TransformedDistribution(
        dist.Normal(np.zeros(3)), dist.transforms.OrderedTransform()
    )
    center, root = sample("center", ordered), sample("root", dist.LKJCholesky(3))
    bound = sample("bound", dist.Gamma(2.0))
    sample("below", dist.Uniform(0, bound))
    with plate("rows", len(x)):
        sample("group", dist.Categorical(probabilities), obs=group)
        sample("x", dist.MultivariateNormal(center, scale_tril=root), obs=x)


def complex_data(signal):
    observe(sample("gain", dist.Normal()) * signal.real, signal.imag)


def covariance(x):
    matrix = sample("matrix", RiemannianGaussian(make_random_spd(3), 0.7))
    with plate("rows", len(x)):
        sample("x", dist.MultivariateNormal(0, matrix), obs=x)


def subsampled(x, y, subsample_size=100):
    w = sample("w", dist.Normal().expand([3]).to_event(1))
    with plate("rows", len(y), subsample_size=subsample_size) as rows:
        sample("y", dist.Normal(numpyro.subsample(x, 1) @ w), obs=jnp.asarray(y)[rows])


def centered(x, y):
    observe(sample_linear_predictor(x - x.mean(0)), y)


def lagged(x, y):
    observe(sample_linear_predictor(x) + jnp.roll(y, 1) / 10, y)


def averaged(x, y):
    with handlers.scale(scale=1 / len(y)):
        observe(0.0, y)


def local(y):
    with plate("rows", len(y)):
        sample("y", dist.Normal(sample("z", dist.Normal())), obs=y)


def local_outside(y):
    observe(sample("z", dist.Normal().expand([len(y)]).to_event(1)), y)


def no_plate(x, y):
    sample("y", dist.Normal(sample_linear_predictor(x)), obs=y)


def closed_over():
    observe(sample_linear_predictor(X), Y)


def counts_its_groups(group, y):
    observe(sample("effect", dist.Normal().expand([len(np.unique(group))]).to_event(1))[group], y)


def state_space(y):
    def step(level, observed):
        level = sample("level", dist.LogNormal(jnp.log(level), 0.5))
        sample("y", dist.Normal(level), obs=observed)
        return level, None

    scan(step, sample("first", dist.LogNormal()), y)


def timestamps(milliseconds, y):
    observe(sample("slope", dist.Normal()) * ((milliseconds - 1.7e12) / 1e10), y)


SPLIT = {
    regression: (X, Y),
    given_size: (N, {"x": X, "y": Y}),
    rows_last: (X.T, Y),
    weighted_and_masked: (X, np.where(GROUP == 0, np.nan, Y), WEIGHTS),
    several_sites: (X, Y, COUNTS),
    grouped_with_data_in_a_prior: (GROUP, Y),
    nested_plates: (X,),
    constrained: (X, GROUP),
    covariance: (X,),
    complex_data: (X[:, 0] + 1j * Y,),
}
UNSPLIT = {
    centered: ((X, Y), "depends on the other rows"),
    lagged: ((X, Y), "depends on the other rows"),
    averaged: ((X, Y), "depends on the other rows"),
    grouped: ((GROUP, Y), "depends on the other rows"),
    timestamps: ((1_700_000_000_000 + 10**7 * np.arange(N), Y), "depends on the other rows"),
    local: ((Y,), "holds the latent site 'z'"),
    local_outside: ((Y,), "does not run on one row"),
    closed_over: ((), "not among the model's array arguments"),
    counts_its_groups: ((GROUP, Y), "does not run on one row"),
    no_plate: ((X, Y), "no plate"),
    state_space: ((Y[:20],), "no plate"),
}


def assert_same_posterior(target, model, *args):
    """In value and gradient, at a point that the target has not tried."""
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), target.start)

    @jax.jit
    def evaluate_both(pieces, params):
        ours = jax.value_and_grad(compute_energy, 3)(*pieces, params)
        return ours, jax.value_and_grad(lambda p: potential_energy(model, args, {}, p))(params)

    ours, theirs = evaluate_both((*target.build_likelihood(), target.log_prior), params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-3), ours, theirs)


@pytest.mark.parametrize("model", SPLIT, ids=lambda model: model.__name__)
@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.slow
def test_independent_rows_are_split(model):
    target = build_target(model, *SPLIT[model])
    assert target.why_not_split is None and {len(column) for column in target.rows.data} == {N}
    assert_same_posterior(target, model, *SPLIT[model])


@pytest.mark.parametrize("model", UNSPLIT, ids=[getattr(m, "__name__", "grouped") for m in UNSPLIT])
def test_other_models_keep_all_their_data(model):
    args, reason = UNSPLIT[model]
    target = build_target(model, *args)
    assert target.rows is None and reason in target.why_not_split
    if model is not averaged:
        assert_same_posterior(target, model, *args)


def test_scale_handler_does_not_scale_the_jacobian():
    target, unconstrained = build_target(averaged, X, Y), 0.4
    prior = stats.halfnorm.logpdf(np.exp(unconstrained), scale=2) / N
    np.testing.assert_allclose(
        target.log_prior({"scale": np.float32(unconstrained)}), prior + unconstrained, 1e-5
    )


def test_a_subsample_in_the_model_does_not_shrink_the_data():
    target = build_target(subsampled, X, Y)
    assert target.why_not_split is None
    assert_same_posterior(target, subsampled, X, Y, None)


def test_any_subset_of_rows_has_the_losses_of_those_rows():
    loss_fn, data = build_target(weighted_and_masked, X, Y, WEIGHTS).rows
    w, rows = np.float32([0.3, -1, 0.5]), RNG.choice(N, 7)
    batch = [np.asarray(column)[rows] for column in data]
    actual = jax.jit(jax.vmap(loss_fn, (None, 0)))({"w": w}, batch)
    np.testing.assert_allclose(actual, -(WEIGHTS * stats.norm.logpdf(Y, X @ w))[rows], 1e-5)


def test_the_loss_costs_what_a_hand_written_one_does_and_the_prior_reads_no_rows():
    def model(x, counts):
        w = sample("w", dist.Normal(0, jnp.std(x, 0)).to_event(1))
        with plate("rows", len(x)):
            sample("counts", dist.Poisson(jnp.exp(x @ w)), obs=counts)

    def compute_loss_directly(params, example):
        rate = jnp.exp(example[0] @ params["w"])
        return rate - example[1] * jnp.log(rate)

    def count_operations(*pieces):
        actual = (
            jax.jit(jax.grad(compute_energy, 3))
            .lower(*pieces, target.start)
            .compile()
            .cost_analysis()
        )
        return np.array([actual["flops"], actual["transcendentals"]])

    target, prior = build_target(model, X, COUNTS), jax.tree_util.Partial(lambda params: 0.0)
    assert max(leaf.size for leaf in jax.tree.leaves(target.log_prior)) == 3
    hand_written = count_operations(
        jax.tree_util.Partial(compute_loss_directly), (X, 1.0 * COUNTS), prior
    )
    assert np.all(count_operations(*target.rows, target.log_prior) <= 1.25 * hand_written)


def test_build_target_does_not_dispatch_eagerly():
    with record_compilations() as compilations:
        build_target(regression, X[:1234], Y[:1234])
    assert len(compilations) <= 2


def test_a_second_call_shares_programs_only_where_they_compute_the_same():
    def model(y, scale, slope):
        @jax.custom_jvp
        def link(x):
            return x

        link.defjvp(lambda x, change: (x[0], slope * change[0]))
        shift = jax.jit(
            lambda x: (x * np.array([1, scale])).sum()
        )  # a constant in an inner program
        probability = sample("probability", dist.Beta(2, 2))
        numpyro.factor("tilt", shift(probability if slope is None else link(probability)))
        with plate("rows", len(y)):
            sample("y", dist.Bernoulli(probability), obs=y)

    def prior(*arguments):
        return build_target(model, *arguments).log_prior.func

    first, y = prior(np.arange(2000) % 2, 1.0, None), np.ones(2000, int)
    with record_compilations() as compilations:
        assert prior(y, 1.0, None) == first
    assert not compilations
    assert prior(y, 2.0, None) != first and prior(y, 1.0, 1.0) != prior(y, 1.0, 2.0)


def test_the_start_is_inside_a_support_that_depends_on_the_data():
    def model(y):
        top = sample("top", dist.LogNormal())
        with plate("rows", len(y)):
            sample("y", dist.Uniform(0, top, validate_args=True), obs=jnp.asarray(y))

    assert np.exp(build_target(model, 2 * WEIGHTS).start["top"]) > 2 * WEIGHTS.max()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: sample("count", dist.Poisson(0.5)), "'count' is discrete"),
        (lambda: sample("die", dist.DiscreteUniform(1, 6)), "'die' is discrete and starts at 1"),
        (lambda: scan(lambda *_: (0, sample("k", dist.Poisson(1.0))), 0, Y), "'k' is discrete"),
        (lambda: sample("spike", dist.Delta(1.0)), "'spike' is a point mass"),
        (lambda: sample("arrow", dist.ProjectedNormal(np.ones(3))), "'arrow' can't be sampled"),
        (lambda: numpyro.primitives.mutable("count", 0), "'count' is mutable"),
        (lambda: sample("y", dist.Normal(), obs=0.0), "no latent site"),
        (lambda: observe(0.0, np.array([1, np.nan])), "site 'y' is"),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unsupported_sites_are_rejected_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        build_target(model)
