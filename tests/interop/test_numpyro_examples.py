"""Whole analyses with `sample_model`. `benchmarks.numpyro_references` runs all ten models."""

import matplotlib
import pytest

from benchmarks.models.numpyro_examples import EXAMPLES
from benchmarks.numpyro_references import compute_errors
from examples import numpyro_covariance, numpyro_workflow
from jaxsample.interop.numpyro import sample_model
from tests.support import MAX_Z, make_key

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("name", ["batting", "occupancy"])
@pytest.mark.slow
def test_examples_agree_with_stored_nuts_references(name):
    """Of about 100 comparisons, one would fail by chance with probability 1e-3."""
    result = sample_model(make_key(), *EXAMPLES[name])
    assert compute_errors(name, result.draws).max() < MAX_Z and not result.problems()


@pytest.mark.slow
def test_the_workflow_example(tmp_path):
    matplotlib.use("Agg")
    comparison = numpyro_workflow.main(tmp_path, num_draws=500)
    assert list(comparison.index) == ["negative binomial", "Poisson"]
    assert len(list(tmp_path.glob("*.png"))) == 5


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
@pytest.mark.slow
def test_the_covariance_example(capsys):
    numpyro_covariance.main(num_chains=2, num_draws=100)
    prior, posterior = (line.split()[-1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert float(posterior) < 0.6 * float(prior)
