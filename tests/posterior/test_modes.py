"""The weights of modes, against closed forms and quadrature.

A weight has a standard error of at most 0.008 in 4,000 independent draws, so 0.03 is 3.8 of them.
"""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import log_softmax, logsumexp

import jaxsample as js
from benchmarks.multimodal import build_distant_modes, build_gaussian_mixture, build_lynx
from jaxsample._core.pytree import replace_unchecked
from jaxsample.chains import SamplingWarning
from jaxsample.posterior.modes import exploration, search
from jaxsample.posterior.modes.mixture import Draws, fit_mixture
from tests.models import Y, sample_on_one_device
from tests.support import assert_mean, compute_grid_moments, make_key, record_compilations

BOX = js.posterior.box_prior(-60, 60)
DISTANT = build_distant_modes()


def build_mixture(weights, sds):
    """With the shapes of `DISTANT`, so that they share executables. Chains start in ∓x₀."""
    means = [[-3, 0, 0], [3, 0, 0], [40, 40, 40], [-40, 40, 40]]
    return build_gaussian_mixture(weights, means, [*sds, [0.1] * 3, [0.1] * 3])


PAIR = build_mixture([0.7, 0.3, 1e-30, 1e-30], [[0.05, 0.3, 0.4], [0.3, 0.3, 0.3]])


def start_in_either_mode(key):
    return jnp.array([3.0, 0, 0]) * jnp.sign(jax.random.normal(key))


def sample_mixture(model, start=None, **options):
    start = model.params if start is None else start
    return sample_on_one_device(model.loss_fn, start, model.data, BOX, **options)


def replace_modes(result, **changes):
    """The result's first draw, with another mixture for all later ones."""
    modes = result.sampler.modes._replace(**changes)
    draws, stats = jax.tree.map(lambda x: x[:, :1], (result.draws, result.stats))
    sampler = replace_unchecked(result.sampler, modes=modes)
    return type(result)(
        draws,
        stats,
        result.state,
        settings=result.settings,
        sampler=sampler,
        continuation=result.continuation,
    )


@pytest.fixture(scope="module")
def pair_result():
    return sample_mixture(PAIR, start_in_either_mode, tempering=False)


def test_modes_with_unequal_weights_and_shapes_get_their_weights(pair_result):
    result = pair_result
    weights = PAIR.measure_weights(result.draws)
    np.testing.assert_allclose(weights, PAIR.weights, atol=0.03)
    np.testing.assert_array_equal(result.stats["mode"], PAIR.label_draws(result.draws))
    np.testing.assert_allclose(result.mode_weights, weights[:2])
    assert not result.problems() and result.diagnosis.min_ess > 2000
    assert f"mode 1: weight {weights[1]:.3f} ± 0.00" in str(result)
    assert re.search(r"mode 0: .*, params\[0\] ≈ -(3|2.9)", str(result))


def test_the_chain_is_exact_for_a_wrong_mixture(pair_result):
    """The first component is duplicated and shifted, so that the responsibilities matter."""
    result = pair_result
    modes = jax.tree.map(np.array, result.sampler.modes)
    for field in modes[:-1]:
        field[2] = field[0]
    modes.means[2] += modes.factors[0] @ [1, 1, 0]
    modes.log_weights[:3] = log_softmax([0.0, 1.0, 0.5])
    modes.factors[2] *= 0.6
    modes.whiteners[2] /= 0.6
    modes.log_volumes[2] += 3 * np.log(0.6)
    draws = replace_modes(result, **modes._asdict()).extend_draws(16_000).draws[:, 1:]
    labels = PAIR.label_draws(draws)
    _, means, whiteners = PAIR.loss_fn.args
    whitened = np.einsum("...ij,...j->...i", whiteners[labels], draws - means[labels])
    is_first = (labels == 0)[..., None]
    batches = np.dstack([is_first, whitened * is_first, whitened**2]).reshape(200, -1, 7).mean(1)
    assert_mean(batches, [0.7, 0, 0, 0, 1, 1, 1])
    assert batches[:, 0].std() / 200**0.5 < 0.02 * 0.7 / 4.5


def test_the_sampler_jumps_under_vmap_and_scan(pair_result, unoptimized):
    def step(state, keys):
        state = jax.vmap(pair_result.sampler.step)(keys, state)[0]
        return state, state.position

    draws = jax.lax.scan(step, pair_result.state, jax.random.split(make_key(), (1000, 4)))[1]
    np.testing.assert_allclose(PAIR.measure_weights(np.asarray(draws)), PAIR.weights, atol=0.03)


def test_a_mode_that_jumps_never_reach_is_reported(pair_result):
    """All chains end in the other mode, so R-hat cannot show it."""
    result = pair_result
    moved = np.array(result.sampler.modes.means)
    moved[1] += 20
    broken = replace_modes(result, means=moved)
    first = np.argmin(PAIR.label_draws(result.state.position))
    state = jax.tree.map(lambda x: x[[first] * 4], result.state)
    with pytest.warns(SamplingWarning, match=r"weights of modes \[1\] are unreliable"):
        extended = replace_unchecked(broken, state=state).extend_draws(1000)
    with pytest.raises(ValueError, match="unreliable"):
        extended.estimate_log_evidence()


def test_checkpoints_pickles_and_extensions_keep_the_jumps(pair_result, tmp_path):
    options = {"tempering": False, "checkpoint": tmp_path}
    first = sample_mixture(PAIR, start_in_either_mode, num_draws=500, **options)
    resumed = sample_mixture(PAIR, start_in_either_mode, **options)
    for result in resumed, pickle.loads(pickle.dumps(first)).extend_draws(500):
        np.testing.assert_array_equal(result.draws, pair_result.draws)
        np.testing.assert_array_equal(result.stats["mode"], pair_result.stats["mode"])


def test_tempering_finds_modes_that_no_chain_starts_in():
    assert DISTANT.measure_weights(sample_mixture(DISTANT).draws)[0] == 1
    result = sample_mixture(DISTANT, tempering=True)
    np.testing.assert_allclose(DISTANT.measure_weights(result.draws), DISTANT.weights, atol=0.03)
    assert len(result.mode_weights) == 4 and not result.problems()
    evidence = result.estimate_log_evidence()
    assert abs(evidence.log_evidence + 3 * np.log(120)) < 4.5 * evidence.standard_error < 0.1

    warm = sample_mixture(DISTANT, warm_start=result, tempering=False)
    np.testing.assert_allclose(DISTANT.measure_weights(warm.draws), DISTANT.weights, atol=0.03)


TRIPLE = build_gaussian_mixture(
    [0.3, 0.3, 0.4, 1e-30], [[-3, 0, 0], [3, 0, 0], [0, 9, 0], [0, 0, 9]], np.full((4, 3), 0.3)
)


def test_two_modes_start_a_search_for_more():
    result = sample_mixture(TRIPLE, start_in_either_mode)
    np.testing.assert_allclose(TRIPLE.measure_weights(result.draws), TRIPLE.weights, atol=0.03)


@pytest.mark.slow
def test_a_search_that_was_skipped_is_reported(monkeypatch):
    monkeypatch.setattr(search, "_MAX_STEP_COST_FOR_MODES", 0)
    with pytest.warns(SamplingWarning, match="found 2 modes and there are probably more"):
        sample_mixture(TRIPLE, start_in_either_mode)


def test_a_chain_in_an_empty_mode_starts_a_search_for_more():
    model = build_gaussian_mixture(
        [1e-8, 1e-30, 1, 1e-30], TRIPLE.loss_fn.args[1], np.full((4, 3), 0.15)
    )
    result = sample_mixture(model, start_in_either_mode)
    assert model.measure_weights(result.draws)[2] == 1 and result.sampler.modes is None
    assert "warmup moved 4 of 4 chains" in str(result)


def test_one_mode_needs_no_search_and_no_further_executable(pair_result, monkeypatch):
    monkeypatch.delattr(exploration, "explore_regions")
    with record_compilations() as compilations:
        result = sample_mixture(DISTANT, start_in_either_mode)
    assert not compilations and "mode" not in result.stats and result.mode_weights == [1]


@pytest.mark.slow
def test_the_period_of_lynx_in_every_third_year():
    """Aliases of the period have 41% of the mass."""
    model = build_lynx(3)
    result = sample_on_one_device(*model[:4], tempering=True)
    np.testing.assert_allclose(model.measure_weights(result.draws), model.weights, atol=0.03)
    assert model.weights.min() > 0.15 and not result.problems()


def compute_root_loss(root, y):
    return (root**2 - y) ** 2 / 2


def summarize_root(root):
    return jnp.stack([root > 0, root**2])


@pytest.mark.slow
def test_jumps_and_evidence_on_minibatches_with_a_transform(unoptimized):
    y, prior = Y + 3, Partial(lambda root: -((root - 1) ** 2) / 8)
    options = {"rho": 0.7, "tempering": False, "thin": 2, "transform": summarize_root}
    result = sample_on_one_device(compute_root_loss, 0.0, y, prior, **options)
    assert result.batch_sizes.mean() == pytest.approx(14, 0.1) and len(result.mode_weights) == 2
    grid = np.linspace(-3, 3, 3001)
    log_density = prior(grid) - compute_root_loss(grid[:, None], y).sum(1)
    expected = compute_grid_moments(np.c_[grid > 0, grid**2], log_density)[0]
    assert_mean(result.draws.reshape(80, -1, 2).mean(1), expected)
    value, error = result.estimate_log_evidence()
    assert abs(value - logsumexp(log_density, b=0.002)) < 4.5 * error < 0.1


def test_a_mixture_is_fitted_to_close_clusters_of_unequal_shapes():
    rng, sds = np.random.default_rng(0), np.array([[1, 0.01, 1], [0.1, 1, 1], [3, 3, 0.02]])
    labels, normals = rng.choice(3, 3000, p=[0.5, 0.3, 0.2]), rng.normal(size=(3000, 3))
    positions = 6 * np.eye(3)[labels] + sds[labels] * normals
    mixture = fit_mixture(Draws(positions, np.zeros(3000), normals / sds[labels]), 8)
    np.testing.assert_allclose(np.sort(np.exp(mixture.log_weights)), [0.2, 0.3, 0.5], atol=0.03)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [(300, {}, "at most 256 parameters, got 300"), (3, {"is_network": True}, "a network")],
)
def test_tempering_names_its_limits(size, options, message):
    with pytest.raises(ValueError, match=message):
        sample_on_one_device(lambda x, y: x @ x, np.zeros(size), Y, None, tempering=True, **options)


def test_tempering_under_jit_names_the_host():
    def fit(key):
        return js.sample_posterior(key, compute_root_loss, 0.0, Y, log_prior=None, tempering=True)

    with pytest.raises(ValueError, match="outside jit and vmap"):
        jax.jit(fit)(make_key())
