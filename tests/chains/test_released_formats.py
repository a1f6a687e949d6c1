"""What released versions stored loads, resumes, and rejects an edited model.

The posterior's moments are compared within about 5 standard errors.
"""

import json
import pickle
import re
import shutil
from functools import partial

import jax
import numpy as np
import pytest

from jaxsample.chains import SamplingWarning, load
from jaxsample.chains.checkpoint.formats import VERSION
from tests.chains import stored
from tests.chains.support import add_penalty, assert_rejected, read_files, truncate_prior
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
DATA = ROOT / "tests/data"
LOCATION_MOMENTS = stored.Y.sum() / 20.25, 20.25**-0.5


@pytest.fixture
def copy_checkpoint(tmp_path):
    return lambda name: shutil.copytree(DATA / f"checkpoint-{name}", tmp_path / "run[1]")


def assert_moments(draws, mean, sd):
    """For an effective sample size of at least 600."""
    np.testing.assert_array_less(abs(draws.mean((0, 1)) - mean) / sd, 0.2)
    np.testing.assert_allclose(draws.std((0, 1)), sd, rtol=0.15)


def resume_twice(call, directory, select=lambda draws: draws, num_draws=1000):
    """Assert that the stored draws and statistics remain, and return the new result."""
    old = load(directory)
    count = select(old.draws).shape[1]
    call(directory, num_draws=count + 5)
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["version"] == VERSION and manifest["run"]["facts"]["hash"] == "by rows"
    result = call(directory, num_draws=num_draws)
    for new in result, load(directory):
        np.testing.assert_array_equal(select(new.draws)[:, :count], select(old.draws))
        for name in "acceptance_rate", "batch_size", "is_accepted":
            np.testing.assert_array_equal(new.stats[name][:, :count], old.stats[name])
    return result


@pytest.mark.parametrize(
    ("name", "call", "first_draw"),
    [
        ("v1-csmala", stored.csmala, 1.0115174),
        ("v1-exact", stored.exact, 0.7569657),
        ("v2-csmala", stored.csmala, 1.0115174),
    ],
)
def test_run_resumes_to_the_same_draws(copy_checkpoint, name, call, first_draw):
    directory = copy_checkpoint(name)
    next(directory.glob("draws-*")).joinpath("Thumbs.db").write_text("unrelated")
    old = load(directory).draws
    np.testing.assert_allclose(old[0, 0], first_draw, atol=1e-6)
    edits = [{"loss": add_penalty(stored.location_loss, 1.0)}]
    assert_rejected(call, directory, [*edits, {"log_prior": truncate_prior(old.max() - 1e-4)}])
    assert_rejected(call, directory, [{"transform": lambda x: -x}], "transform")
    draws = resume_twice(call, directory, num_draws=60).draws
    np.testing.assert_allclose(draws, call(None, num_draws=60).draws, atol=1e-5)


def compute_logistic_moments():
    """Laplace's approximation, which 20,000 rows make accurate."""
    (x, y), mode = stored.logistic_data(), np.zeros(2)
    for _ in range(8):
        p = 1 / (1 + np.exp(-x @ mode))
        covariance = np.linalg.inv(x.T * (p * (1 - p)) @ x + np.eye(2) / 4)
        mode += covariance @ (x.T @ (y - p) - mode / 4)
    return mode, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("name", ["v1-batches", "v2"])
@pytest.mark.slow
def test_minibatch_run_resumes(copy_checkpoint, name):
    directory = copy_checkpoint(name)
    old = load(directory).draws
    assert old.shape == (2, 40, 2)
    edits = [{"loss": add_penalty(stored.logistic_loss)}]
    edits.append({"log_prior": truncate_prior(old.max() - 1e-4)})
    assert_rejected(stored.logistic, directory, edits)
    assert_rejected(stored.logistic, directory, [{"transform": lambda x: -x}], "transform")
    result = resume_twice(stored.logistic, directory)
    assert result.settings.rho < 0.1 if name == "v2" else result.settings.rho == 1
    assert_moments(result.draws, *compute_logistic_moments())


@pytest.mark.parametrize("name", ["v1", "v1-resaved"])
def test_format_1_run_on_all_data_resumes(copy_checkpoint, name):
    """The second is the first after a format 2 release had resumed it."""
    directory = copy_checkpoint(name)
    np.testing.assert_allclose(load(directory).draws["w"][0, 0], [0.9254786, -0.8408011], atol=1e-6)
    assert_rejected(stored.regression, directory, [{"loss": add_penalty(stored.regression_loss)}])
    result = resume_twice(stored.regression, directory, lambda draws: draws["w"])
    x, y = stored.regression_data()
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    assert_moments(result.draws["w"], covariance @ x.T @ y, np.sqrt(np.diag(covariance)))
    expected = -((result.draws["w"] @ x.T - y) ** 2) / 2
    np.testing.assert_allclose(result.log_likelihood()["data"], expected, atol=1e-5)


def test_format_2_run_on_all_data_resumes(copy_checkpoint):
    directory = copy_checkpoint("v2-location")
    edits = [{"loss": add_penalty(stored.location_loss)}]
    assert_rejected(stored.location, directory, edits, "loss")
    assert_rejected(stored.location, directory, [{"log_prior": truncate_prior(3.0)}], "prior")
    assert_rejected(stored.location, directory, [{"num_warmup": 500}], "num_warmup")
    assert_rejected(stored.location, directory, [{"steps_per_draw": 3}], "steps_per_draw")
    assert_moments(resume_twice(stored.location, directory).draws, *LOCATION_MOMENTS)


@pytest.mark.slow
def test_format_1_run_in_warmup_restarts_with_a_warning(copy_checkpoint):
    directory = copy_checkpoint("v1-warmup")
    assert_rejected(stored.logistic, directory, [{"loss": add_penalty(stored.logistic_loss)}])
    with pytest.warns(SamplingWarning, match="Warm-?up starts again"):
        draws = stored.logistic(directory, num_draws=1000).draws
    np.testing.assert_array_equal(load(directory).draws, draws)
    assert_moments(draws, *compute_logistic_moments())


def test_format_2_run_in_warmup_finishes(copy_checkpoint):
    directory = copy_checkpoint("v2-location-warmup")
    edits = [{"loss": add_penalty(stored.location_loss)}]
    assert_rejected(stored.location, directory, edits, "loss")
    assert_moments(stored.location(directory, num_draws=1000).draws, *LOCATION_MOMENTS)


@pytest.mark.parametrize("name", ["v2-network", "v2-network-fit"])
@pytest.mark.slow
def test_network_resumes(copy_checkpoint, name):
    directory = copy_checkpoint(name)
    assert_rejected(stored.network, directory, [{"loss": add_penalty(stored.network_loss)}], "loss")
    if name == "v2-network":
        draws = resume_twice(stored.network, directory, num_draws=100).draws
    else:
        draws = stored.network(directory, num_draws=100).draws
    x, (slopes, biases, weights) = np.arange(-16, 17) / 8, np.moveaxis(draws[:, 50:], 2, 0)
    hidden = np.tanh(slopes[..., None] * x + biases[..., None])
    errors = (weights[..., None] * hidden).sum(-2) - abs(x)
    assert np.sqrt((errors**2).mean()) < 0.25  # the noise's sd; a constant's error is 0.6
    assert len(np.unique(draws[:, 50:, 0, 0])) > 50


def test_approximate_network_resumes_with_its_own_sampler(copy_checkpoint):
    """A new run with `exact=False` would use SGHMC."""
    directory, call = (
        copy_checkpoint("v2-network-approximate"),
        partial(stored.network, exact=False),
    )
    result = resume_twice(call, directory, num_draws=60)
    assert result.settings.method != "SGHMC" and len(np.unique(result.draws[:, 20:, 0, 0])) > 40


def test_sample_model_run_warns_until_it_holds_constrained_values(copy_checkpoint, recwarn):
    directory = copy_checkpoint("v2-poisson")
    with pytest.warns(SamplingWarning, match="sample_model.*unconstrained"):
        log_rates = load(directory).draws["rate"]
    assert_rejected(stored.poisson, directory, [{"exposure": 1.1}])
    stored.poisson(directory, num_draws=30)
    draws = stored.poisson(directory, num_draws=1000).draws
    np.testing.assert_allclose(draws["rate"][:, :20], np.exp(log_rates), 1e-5)
    assert_moments(draws["rate"], 102 / 4.1, 102**0.5 / 4.1)
    recwarn.clear()
    loaded = load(directory).draws
    assert loaded.keys() == {"rate", "interval"}
    assert not [x for x in recwarn if x.category is SamplingWarning]
    for site in loaded:
        np.testing.assert_allclose(loaded[site], draws[site], 1e-6)


@pytest.mark.parametrize("name", ["location", "poisson"])
def test_pickled_result_loads(name):
    result = pickle.loads((DATA / f"result-{name}.pickle").read_bytes())
    expected = load(DATA / f"checkpoint-v2-{name}")
    if name == "location":
        np.testing.assert_array_equal(result.draws, expected.draws)
    else:
        np.testing.assert_allclose(result.draws["rate"], np.exp(expected.draws["rate"]), 1e-5)
    np.testing.assert_equal(result.stats, expected.stats)
    assert "2 chains x 20 draws" in str(result)


def test_pickled_result_keeps_its_model_and_state():
    result = pickle.loads((DATA / "result-location.pickle").read_bytes())
    expected = -stored.location_loss(result.draws[..., None], stored.Y)
    np.testing.assert_allclose(result.log_likelihood()["data"], expected, atol=1e-5)
    np.testing.assert_array_equal(result.state.position, result.draws[:, -1])
    keys = jax.random.split(jax.random.key(0), 2)
    state, info = jax.vmap(result.sampler.step)(keys, result.state)
    assert info.acceptance_rate.all() and (state.position != result.state.position).all()


def test_fixtures_hold_no_absolute_paths():
    for path, content in read_files(DATA).items():
        assert not re.search(rb"/(tmp|home|work|root|Users)/", content), path
