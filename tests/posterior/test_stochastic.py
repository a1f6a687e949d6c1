"""`exact=False` for networks: SGHMC, streamed data, prior scales and the estimate of the time."""

import pickle
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from benchmarks.networks import TASKS
from jaxsample._core.pytree import replace_unchecked
from jaxsample.chains import progress
from jaxsample.posterior.model.model import make_model
from jaxsample.posterior.planning.problem import prepare_problem
from jaxsample.posterior.stochastic import minibatches, planning, streaming
from jaxsample.posterior.stochastic.preconditioner import select_rotated_axes
from tests.models import sample_on_one_device
from tests.posterior.nuts_references import (
    NETWORK_LOSS,
    PRIOR,
    init_network,
    load_reference,
    make_sine_data,
    predict,
)
from tests.support import compute_grid_moments, jit_unoptimized, make_key

SINE_DATA, INPUT_COUNT = make_sine_data(40, 0.5), 8
sample_network = partial(
    sample_on_one_device, NETWORK_LOSS, init_network, SINE_DATA, PRIOR, exact=False
)


def assert_approximates(draws, mean, variance):
    """Means within 0.2 sd, and sds from 0.9 to 1.2 times the truth. A temperature of 1.1 gives
    1.05, and at an ESS of 1,000 each limit is at least 6 standard errors from that."""
    draws = np.asarray(draws, float)
    ratios = draws.std((0, 1)) / np.sqrt(variance)
    assert ratios.min() > 0.9 and ratios.max() < 1.2, f"the sd ratios are {ratios}"
    assert np.max(abs(draws.mean((0, 1)) - mean) / np.sqrt(variance)) < 0.2


@pytest.fixture(scope="module")
def result():
    return sample_network(steps_per_draw=32)


def test_tanh_network_approximates_nuts_and_reports_its_bias(result):
    assert_approximates(jax.vmap(jax.vmap(predict))(result.draws), *load_reference("network"))
    assert result.settings.method == "SGHMC" and result.settings.rho == 0.5
    assert str(result).startswith("Approximate posterior") and not result.problems()
    for kind in ("kinetic", "configurational"):
        temperature = result.stats[f"{kind}_temperature"].mean()
        assert 0.9 < temperature < 1.2 and f"{kind} {temperature:.2f}" in str(result)
    assert result.log_likelihood()["data"].shape == (4, 1000, 40)


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_moment_test_detects_a_minibatch_gradient_without_its_weight(monkeypatch, unoptimized):
    def estimate_wrongly(*arguments, estimate=minibatches.estimate_likelihood):
        return jax.tree.map(lambda x: x / 2, estimate(*arguments))  # half of the rows

    monkeypatch.setattr(minibatches, "estimate_likelihood", estimate_wrongly)
    broken = sample_network(steps_per_draw=32, transform=predict)
    with pytest.raises(AssertionError, match="sd ratios"):
        assert_approximates(broken.draws, *load_reference("network"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("kinetic_temperature", 2.0, "kinetic temperature is 2"),
        ("clipped_share", 0.3, "30% of a chain's gradients were clipped"),
        ("acceptance_rate", 0.8, "20% of a chain's steps were reverted"),
    ],
)
def test_large_bias_is_a_problem(result, name, value, message):
    biased = replace_unchecked(result, stats=result.stats | {name: np.full((4, 1000), value)})
    (problem,) = biased.problems()
    assert message in problem and str(biased).startswith("Approximate, unreliable")


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_resumed_and_extended_runs_repeat_the_draws(result, tmp_path):
    sample = partial(sample_network, steps_per_draw=32, checkpoint=tmp_path)
    short = pickle.loads(pickle.dumps(sample(num_draws=10)))
    for longer in (sample(num_draws=30), short.extend_draws(20)):
        np.testing.assert_array_equal(longer.draws["v"], result.draws["v"][:, :30])


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_warm_start_skips_optimization(result):
    warm = sample_network(warm_start=result, steps_per_draw=32, seed=1)
    assert warm.sampler.num_fit_steps < result.sampler.num_fit_steps / 2
    assert_approximates(jax.vmap(jax.vmap(predict))(warm.draws), *load_reference("network"))


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_long_run_prints_an_estimate_unless_progress_is_off(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONG_RUN_SECONDS", 0)
    sample_network(steps_per_draw=32, progress=False)
    assert not capsys.readouterr().err
    sample_network(steps_per_draw=32)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Estimated time: ") and "lower num_warmup" in line


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_wide_classifier_leaves_its_mode_without_overshooting_the_prior(unoptimized):
    """Its 20,122 weights separate the classes, so the gradients at the mode are nearly 0."""
    task = TASKS["convolutional"](0)
    data = jax.tree.map(lambda x: x[:400], task.train)
    options = {"exact": False, "num_chains": 1, "num_warmup": 1600, "num_draws": 20}
    actual = sample_on_one_device(task.loss_fn, task.init, data, task.log_prior, **options)
    assert actual.draws[1]["w"].std() == pytest.approx(1, abs=0.1)
    assert max(leaf.std() for leaf in jax.tree.leaves(actual.draws)) < 1.5


@pytest.mark.slow
def test_vmapped_fits_are_valid_or_nan(unoptimized):
    def fit(y):
        options = {"exact": False, "log_prior": PRIOR, "transform": predict, "steps_per_draw": 32}
        return js.sample_posterior(
            make_key(), NETWORK_LOSS, init_network, (SINE_DATA[0], y), num_chains=2, **options
        )

    fits = jax.vmap(fit)(np.stack([SINE_DATA[1], np.nan * SINE_DATA[1]]))
    assert_approximates(fits.draws[0], *load_reference("network"))
    (problem,) = fits.problems()
    assert np.isnan(fits.draws[1]).all() and problem.startswith("Fit 1: The draws are NaN")


def compute_linear_loss(weights, row):
    return ((row[0] @ weights - row[1]) ** 2).sum() / 2


@pytest.fixture
def mapped_table(tmp_path, monkeypatch):
    """A file of correlated inputs and two targets, sorted by a target, that is streamed."""
    monkeypatch.setattr(streaming, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(planning, "BLOCK_BYTES", 2**20)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, INPUT_COUNT)) + 10 * rng.normal(size=(30_000, 1))
    y = x @ rng.normal(size=(INPUT_COUNT, 2)) + rng.normal(size=(30_000, 2))
    np.save(tmp_path / "table.npy", np.c_[x, y][np.argsort(y[:, 0])].astype("f"))
    return np.load(tmp_path / "table.npy", mmap_mode="r+")


def sample_table(table, **options):
    data = table[:, :INPUT_COUNT], table[:, INPUT_COUNT:]
    start = np.random.default_rng(0).normal(size=(INPUT_COUNT, 2))
    options = {"exact": False, "is_network": True, "steps_per_draw": 24, "num_chains": 2} | options
    return sample_on_one_device(compute_linear_loss, start, data, PRIOR, **options)


@pytest.mark.slow
def test_streamed_regression_matches_the_closed_form(mapped_table):
    """The condition number is 800, so a diagonal mass matrix would not mix. The ESS is near 600."""
    actual = sample_table(mapped_table, num_warmup=6000, num_draws=7000)
    x, y = np.split(np.asarray(mapped_table, float), [INPUT_COUNT], axis=1)
    precision = x.T @ x + np.eye(INPUT_COUNT)
    whitened = np.linalg.cholesky(precision).T @ (
        actual.draws - np.linalg.solve(precision, x.T @ y)
    )
    assert actual.sampler.steps_per_block == 2 and actual.settings.rho < 0.02
    assert_approximates(whitened, 0, 1)
    stored = pickle.dumps(actual.sampler)
    assert len(stored) < mapped_table.nbytes / 4
    np.testing.assert_array_equal(pickle.loads(stored).model.data.source.arrays[1], y)
    with pytest.raises(ValueError, match="Streamed data needs the host loop"):
        actual.sampler.step(make_key(), jax.tree.map(lambda x: x[0], actual.state))


def test_nan_in_streamed_data_raises_with_its_row(mapped_table, unoptimized):
    mapped_table[12_346, 0] = np.nan
    with pytest.raises(ValueError, match=r"row 12346, where data\[0\] holds NaN"):
        sample_table(mapped_table)


def test_index_out_of_range_in_streamed_data_raises_with_its_row(monkeypatch, unoptimized):
    monkeypatch.setattr(streaming, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(planning, "BLOCK_BYTES", 2**20)
    labels = np.arange(10_000) % 3
    labels[4322] = 3
    options = {"exact": False, "is_network": True}
    with pytest.raises(ValueError, match="row 4322"):
        sample_on_one_device(
            lambda w, label: w[label] ** 2,
            lambda key: jax.random.normal(key, 3),
            labels,
            PRIOR,
            **options,
        )


def test_stream_is_opened_without_a_copy_and_only_for_networks(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_RESIDENT_BYTES", 2**20)
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", float, (2_000_000, 2))
    tracemalloc.start()
    streaming.open_stream((table[:, 0], table[:, 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 20
    problem = prepare_problem(make_key(), jnp.dot, np.zeros(2), table, None, exact=False)
    assert problem.model.data.shape == table.shape


def test_blocks_read_all_rows_equally_often(mapped_table):
    data = streaming.open_stream(mapped_table).with_block_size(7000)
    blocks = np.array([data.list_block_rows(index) for index in range(400)])
    assert len(np.unique(blocks[:4])) == 28_000 and np.ptp(blocks.mean(1)) < 0.002 * data.n
    counts = np.bincount(blocks.ravel())
    assert len(counts) == data.n and counts.min() > 75


def test_one_cycle_of_minibatches_sums_to_the_full_gradient():
    x = np.random.default_rng(0).normal(size=(103, 3)).astype("f")
    model, cycle_length = make_model(jnp.dot, x, 50.0, None), 12

    def estimate_gradient(count):
        offsets = minibatches.sample_offsets(model, cycle_length, jnp.arange(4, dtype="uint32"))
        cursor = minibatches.advance_cursor(np.uint32(0), cycle_length, count)
        return minibatches.estimate_likelihood(model, x[0], cycle_length, cursor, offsets)[1]

    gradients = jit_unoptimized(jax.vmap(estimate_gradient))(np.arange(12, dtype="uint32"))
    np.testing.assert_allclose(gradients.mean(0), 50 * x.mean(0), rtol=1e-4)


def test_rotations_stay_within_their_budget():
    shapes = (10, 100), (100,), (100, 100), (3, 3, 1, 600)
    assert select_rotated_axes(shapes, 1e9) == ((0, 1), (), (0, 1), (0, 1))
    assert select_rotated_axes(shapes, 2.3e6) == ((0, 1), (), (0,), (0, 1))


def test_sampled_prior_scale_approximates_quadrature():
    """Each of 20 weights is observed twice, so its mean has the variance σ² + 1/2."""
    rng = np.random.default_rng(0)
    groups = np.arange(40) % 20
    y = 1.5 * rng.normal(size=20)[groups] + rng.normal(size=40)
    loss_fn, init, log_prior = js.posterior.add_prior_scales(
        lambda w, row: (w[row[0]] - row[1]) ** 2 / 2, lambda key: 0.1 * jax.random.normal(key, 20)
    )
    options = {"exact": False, "is_network": True, "steps_per_draw": 64}
    actual = sample_on_one_device(loss_fn, init, (groups, y), log_prior, **options)
    grid, means = np.linspace(-4, 2, 601), np.bincount(groups, y) / 2
    variances = np.exp(2 * grid[:, None]) + 1 / 2
    log_density = -(means**2 / variances + np.log(variances)).sum(1) / 2
    log_density += grid - np.exp(2 * grid) / 2
    assert_approximates(actual.draws.log_scales, *compute_grid_moments(grid, log_density))
    assert actual.sampler.is_frozen == (False, True)
    assert abs(actual.draws.weights.mean((0, 1)) - means).max() < 1
