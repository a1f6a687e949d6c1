"""The parts of warmup, each on input whose answer is known, in NumPy and under jit."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter

from jaxsample.posterior.adaptation import mass_matrix, trajectory_length
from jaxsample.posterior.adaptation.network_starts import shuffle_weights
from jaxsample.posterior.adaptation.relocation import relocate_chains
from jaxsample.posterior.adaptation.rounding_noise import MAX_ROUNDING_NOISE, measure_rounding_noise
from jaxsample.posterior.adaptation.state import AdaptationState, OptimizerState
from jaxsample.posterior.adaptation.window import Window
from jaxsample.posterior.kernels.step_size import StepSizeTarget, init_step_size, update_step_size
from jaxsample.posterior.model.layout import Layout
from jaxsample.posterior.planning import batch_design, storage
from jaxsample.posterior.planning.subsampling import SubsamplingConfig
from tests.support import jit_unoptimized


def make_window(positions, gradients=None, energies=None):
    zeros = np.zeros(positions.shape[:2])
    stats = {"num_outside": zeros, "num_nonfinite": zeros, "acceptance_rate": zeros + 1}
    gradients = positions if gradients is None else gradients
    energies = zeros if energies is None else energies
    return Window(positions, gradients, energies, stats, 0, positions.shape[1])


def make_gaussian_window(factor, count):
    z = np.random.default_rng(0).normal(size=(4, count, len(factor)))
    return make_window(z @ factor.T, z @ np.linalg.inv(factor))


def make_state(positions, scale=1.0):
    diagonal = mass_matrix.build_diagonal(np.full(positions.shape, scale))
    zeros = np.zeros(len(positions))
    return AdaptationState(positions, diagonal, zeros, positions[0] * np.nan, zeros.astype(int))


def make_runner(evaluate, like):
    """A `ChainRunner` for `evaluate(positions) -> (energies, gradients)` in NumPy."""

    def init_states(state, positions):
        energies, gradients = evaluate(positions)
        chain = SimpleNamespace(weight=SimpleNamespace(log_density=-energies))
        return SimpleNamespace(chain=chain, point=SimpleNamespace(gradient=gradients))

    return SimpleNamespace(
        config=SimpleNamespace(layout=Layout.of(like), adapts_each_chain=False),
        init_states=init_states,
        sample_uniform=lambda state, shape: np.random.default_rng(1).uniform(-1, 1, shape),
    )


def compute_singular_values(estimate, factor):
    return np.linalg.svd(mass_matrix.get_first(estimate).apply_inverse(factor.T), compute_uv=False)


@pytest.mark.parametrize("start", [-12.0, 6.0])
def test_step_size_reaches_its_target_from_far_away(start):
    def update(state, uniform):
        is_accepted = uniform < jnp.exp(-jnp.exp(2 * state[0]))
        return (update_step_size(state, is_accepted, StepSizeTarget(0.8, 2.0)),) * 2

    uniforms = np.random.default_rng(0).random(2000)
    states = jax.lax.scan(update, init_step_size(np.exp(start)), uniforms)[1]
    assert np.exp(-np.exp(2 * np.mean(states[1000:, 0]))) == pytest.approx(0.8, 0.05)


@pytest.mark.parametrize(
    "transform", [lambda function: function, jit_unoptimized], ids=["numpy", "jit"]
)
def test_dense_mass_matrix_whitens_any_gaussian(transform):
    rng = np.random.default_rng(1)
    factor = np.logspace(-3, 3, 12)[:, None] * (rng.normal(size=(12, 12)) + 30)
    estimate = mass_matrix.build_diagonal(np.tile(abs(factor).sum(1), (4, 1)))
    update, window = transform(mass_matrix.estimate_mass_matrix), make_gaussian_window(factor, 40)
    assert mass_matrix.measure_fisher_divergence(estimate, window) > 1
    for _ in range(4):
        previous, estimate = estimate, jax.device_get(update(estimate, window))
    np.testing.assert_allclose(compute_singular_values(estimate, factor), 1, atol=0.02)
    variances = mass_matrix.get_first(estimate).compute_variances()
    np.testing.assert_allclose(variances, (factor**2).sum(1), 0.04)
    assert mass_matrix.measure_change(previous, estimate) < 1.2
    assert mass_matrix.measure_fisher_divergence(estimate, window) < 0.01
    lengths = trajectory_length.estimate_lengths(estimate, window)
    assert lengths == pytest.approx(trajectory_length.GAUSSIAN_LENGTHS, rel=0.15)


@pytest.mark.parametrize(
    "transform", [lambda function: function, jit_unoptimized], ids=["numpy", "jit"]
)
def test_low_rank_mass_matrix_finds_wide_and_narrow_directions(transform):
    vectors = np.linalg.qr(np.random.default_rng(1).normal(size=(600, 4)))[0]
    factor = np.eye(600) + vectors * [9, 5, -0.9, -0.8] @ vectors.T
    identity, window = (
        mass_matrix.build_diagonal(np.ones((4, 600))),
        make_gaussian_window(factor, 100),
    )
    estimate = jax.device_get(transform(mass_matrix.estimate_mass_matrix)(identity, window))
    assert estimate.kind == "diagonal plus low rank"
    assert np.ptp(np.log(compute_singular_values(estimate, factor))) < np.log(100) / 2.5


@pytest.mark.parametrize("correlation", [0.4, 0.8])
def test_autocorrelation_time_finds_one_slow_column_and_ignores_noise_in_thousands(correlation):
    noise = np.random.default_rng(0).normal(size=(4, 300, 2000))
    draws = lfilter([1], [1, -0.4], noise, axis=1)
    draws[..., 7] = lfilter([1], [1, -correlation], noise[..., 7])
    times = trajectory_length.estimate_autocorrelation_times(make_window(draws))
    assert 0.7 < times.of_values / ((1 + correlation) / (1 - correlation)) < 1.6


def test_draws_outside_the_window_do_not_count():
    window = make_gaussian_window(np.array([[1, 0.5], [0, 2]]), 50)
    padded = jax.tree.map(
        lambda x: np.pad(x, [(0, 0), (7, 9), (0, 0)][: x.ndim], constant_values=99.0), window[:4]
    )
    identity = mass_matrix.build_diagonal(np.ones((4, 2)))
    for function in (
        lambda x: mass_matrix.estimate_mass_matrix(identity, x),
        trajectory_length.estimate_autocorrelation_times,
    ):
        pairs = (jax.tree.leaves(function(x)) for x in (window, Window(*padded, 7, 57)))
        for expected, actual in zip(*pairs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("correlation", [-0.4, 0.5, 0.9])
def test_autocorrelation_sets_the_trajectories_in_a_draw(correlation):
    noise = np.random.default_rng(0).normal(size=(4, 5000, 60))
    noise[..., 7] = lfilter([1], [1, -correlation], noise[..., 7])
    window = make_window(noise if correlation > 0 else noise[..., 7:8])
    times = trajectory_length.estimate_autocorrelation_times(window)
    assert times.of_values == pytest.approx((1 + correlation) / (1 - correlation), rel=0.2)
    cheap, costly = (
        trajectory_length.choose_num_trajectories(times, x, 0, 1e9) for x in (1e3, 1e9)
    )
    assert correlation**costly < 0.65 and costly <= cheap and correlation**cheap < 0.02


ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]


@pytest.mark.parametrize(
    ("sds", "minimum", "offset", "is_moved"),
    [
        (np.full(10, 0.01), 300, 0, True),
        (np.full(10, 0.01), 0, 12, False),  # a chain that has not yet descended
        (np.r_[1e-3, np.ones(9)], 39, 0, False),  # a wide, rotated mode with half the mass
        (np.r_[1e-3, np.ones(9)], 60, 0, True),
        (np.r_[1e-3, np.ones(9)], 39, 12, False),
    ],
)
def test_only_chains_in_empty_regions_are_relocated(sds, minimum, offset, is_moved):
    """Chain 1 is in a second Gaussian mode, `offset` sds along its last eigenvector."""
    center = np.full(10, 100.0)

    def evaluate(x):
        z, is_second = (x - center) @ ROTATION / sds, x.mean(1) > 50
        energies = np.where(is_second, minimum + (z**2).sum(1) / 2, 1e4 * (x**2).sum(1) / 2)
        return energies, np.where(is_second[:, None], z / sds @ ROTATION.T, 1e4 * x)

    # The draws of chain 1 have explored only the width of the narrowest direction.
    draws = np.random.default_rng(0).normal(size=(4, 12, 10)) * [
        [[0.01]],
        [[sds[0]]],
        [[0.01]],
        [[0.01]],
    ]
    draws[1] += center + offset * sds[-1] * ROTATION[:, -1]
    energies, gradients = evaluate(draws.reshape(-1, 10))
    window = make_window(draws, gradients.reshape(draws.shape), energies.reshape(4, 12))
    state = make_state(draws[:, -1], 0.01)
    state = relocate_chains(make_runner(evaluate, center), state, window, np.True_)
    assert state.relocation_attempts == 1
    assert state.relocation_counts.tolist() == [0, is_moved, 0, 0]
    assert (abs(state.positions[1]).max() < 1) == is_moved


@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_rounding_noise_ignores_curvature_and_kinks(scale):
    def evaluate_smooth(x):
        return np.cosh(x[:, 0]) + abs(x[:, 0] - 0.4) / 5, np.sinh(x) + np.sign(x - 0.4) / 5

    def evaluate_rounded(x):
        energies, gradients = evaluate_smooth(x)
        return energies + np.round(1e3 * x[:, 0]) - 1e3 * x[:, 0], gradients

    state = make_state(np.linspace(-1, 1, 4)[:, None], scale)
    smooth, rounded = (
        measure_rounding_noise(make_runner(x, np.zeros(1, "f")), state).rounding_noise
        for x in (evaluate_smooth, evaluate_rounded)
    )
    assert smooth < 0.02 < MAX_ROUNDING_NOISE < rounded


def test_rare_rows_are_in_nearly_every_minibatch():
    counts, squares = np.zeros((2, 1, 128))
    counts[0, [60, 96]] = 100_000, 10
    squares[0, [60, 96]] = 100_000 * 2.0**-36, 10
    residuals = batch_design.Residuals(counts, squares, 0 * counts, [], None, 100_010)
    assert not batch_design.evaluate_design(residuals, 300, False).is_usable
    actual = batch_design.find_design_at(residuals, 0.002)
    assert actual.rho == pytest.approx(0.002, 1e-3) and actual.noise < 0.01
    assert actual.slots[0, 96] > 1000 * actual.slots[0, 60]


def test_untrained_weights_are_shuffled_and_trained_ones_kept():
    rng = np.random.default_rng(0)
    untrained = rng.normal(size=(30, 20)).astype("f")

    def measure_spread(weights, compute_energies):
        actual, is_trained = shuffle_weights(
            Layout.of(weights),
            np.tile(weights.ravel(), (4, 1)),
            lambda shape: rng.uniform(-1, 1, shape),
            compute_energies,
        )
        return round(float((actual - weights.ravel()).std() / weights.std()), 1), is_trained

    def sample_energies(rows):
        return rng.normal(size=len(rows))

    assert measure_spread(untrained, sample_energies) == (1.4, False)
    assert measure_spread(untrained, lambda rows: abs(rows - untrained.ravel()).sum(1))[0] <= 0.1
    structured = untrained + np.outer(rng.normal(size=30), rng.normal(size=20)).astype("f")
    assert measure_spread(structured, sample_energies)[1]


def test_every_field_of_the_state_is_stored():
    rows = np.arange(6.0).reshape(2, 3)
    options = SubsamplingConfig(rows, rows + 1, rows + 2, rows[0], None, None, 30.0, True)
    initial = make_state(rows)._replace(optimizer_state=OptimizerState(0, [rows, 2 * rows]))
    state = jax.tree.map(lambda x: np.asarray(x) + 3, initial)
    stored = storage.serialize_warmup(state, options, True, 1)
    np.testing.assert_equal(storage.deserialize_warmup(stored, initial), (state, options, True, 1))
