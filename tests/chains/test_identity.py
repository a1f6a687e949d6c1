"""An edited model is rejected, and the same model on a machine that rounds differently is not."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.chains import stored
from tests.chains.support import add_penalty, assert_rejected, truncate_prior
from tests.support import make_key

pytestmark = pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")


@pytest.mark.slow
def test_edits_are_detected_under_run_even_beyond_the_draws(tmp_path):
    options = {"transform": jnp.sign}  # the directory holds no positions but the last
    stored.csmala(tmp_path, **options)
    edits = [{"loss": add_penalty(stored.location_loss, 1.0)}, {"log_prior": truncate_prior(4)}]
    assert_rejected(stored.csmala, tmp_path, [{**edit, **options} for edit in edits])


def test_edits_are_detected_under_sample_posterior(tmp_path):
    """The bound moves by half a standard deviation."""
    draws = stored.location(tmp_path, log_prior=truncate_prior(0.9)).draws
    assert 0.8 < draws.max() < 0.9
    edits = [{"log_prior": truncate_prior(0.8)}, {"log_prior": truncate_prior(1.0)}, {}]
    assert_rejected(stored.location, tmp_path, edits, "prior")
    edit = {"loss": add_penalty(stored.location_loss), "log_prior": truncate_prior(0.9)}
    assert_rejected(stored.location, tmp_path, [edit], "loss")


def test_settings_in_a_closure_are_detected(tmp_path):
    def run(directory, step_size=0.1):
        sampler = blackjax.mala(lambda x: -(x**2), step_size)
        return js.run(make_key(), sampler, 1.0, num_draws=30, checkpoint=directory).draws

    np.testing.assert_array_equal(run(tmp_path), run(tmp_path))
    assert_rejected(run, tmp_path, [{"step_size": 0.11}], "settings")


@pytest.mark.slow
def test_checkpoint_resumes_despite_different_rounding_on_two_million_rows(tmp_path):
    jax.config.update("jax_disable_most_optimizations", False)  # its passes outweigh compilation
    y = np.sort(np.random.default_rng(0).normal(3, 1, 2_000_000)).astype("float32")

    def run(directory, order=1, shift=0.0, num_draws=10):
        def log_density(m):
            blocks = y[::order].reshape(2000, -1)
            return (
                -jax.lax.scan(lambda s, b: (s + jnp.sum((m - shift - b) ** 2), 0), 0.0, blocks)[0]
                / 2
            )

        evaluations.append(jax.jit(jax.value_and_grad(log_density))(3.0))
        sampler = blackjax.mala(log_density, 2e-7)
        return js.run(make_key(), sampler, 3.0, num_draws=num_draws, checkpoint=directory).draws

    evaluations = []
    first = run(tmp_path)
    np.testing.assert_array_equal(run(tmp_path, order=-1, num_draws=12)[:, :10], first)
    assert evaluations[0] != evaluations[1]
    assert_rejected(run, tmp_path, [{"shift": 1e-4}])  # a seventh of a standard deviation
