"""The benchmarks' models and arithmetic. Nothing here is timed."""

from functools import partial

import jax
import numpy as np
import pytest
from numpyro.infer.util import potential_energy
from scipy import stats

from benchmarks import (
    calibration,
    compare_ensembles,
    compare_nuts,
    estimates,
    nuts,
    records,
)
from benchmarks.measure import Row
from benchmarks.models import MODELS, compute_accuracy
from benchmarks.models.numpyro_twins import TWINS
from benchmarks.models.problem import load_reference
from benchmarks.networks import TASKS, score_draws


@pytest.mark.parametrize("name", MODELS)
def test_model_quantities_match_the_reference_shapes(name):
    problem = MODELS[name]()
    assert (
        jax.eval_shape(
            partial(nuts.compute_potential, problem, 0), problem.data, problem.params
        ).ndim
        == 0
    )
    shapes = {
        name: x.shape for name, x in jax.eval_shape(problem.constrain, problem.params).items()
    }
    assert shapes == {name: x.shape[1:] for name, x in problem.reference.items()}


def convert_to_sites(name, params):
    if name == "garch":
        params = params | dict(zip(("alpha1", "beta1"), params["logits"], strict=True))
    if name == "mixture":
        params = params | {"mu": np.array([params["low"], params["log_gap"]])}
        params["theta"] = params["logit"]
    return {key.removeprefix("log_"): value for key, value in params.items()}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.slow
def test_numpyro_model_has_the_same_posterior(name, x64):
    problem, rng = MODELS[name](), np.random.default_rng(0)

    @jax.jit
    def compute_difference(params, sites):
        theirs = potential_energy(TWINS[name], jax.tree.leaves(problem.data), {}, sites)
        return nuts.compute_potential(problem, 0, problem.data, params) - theirs

    points = [jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape), problem.params) for _ in range(3)]
    assert (
        np.ptp([compute_difference(point, convert_to_sites(name, point)) for point in points])
        < 1e-2
    )


def test_compute_accuracy_returns_the_largest_errors():
    reference = {"a": np.array([[0.0, 1], [1, 2]]), "b": np.array([5.0, 10])}
    actual = {"a": [[0.1, 0], [1.1, 2]], "b": [6, 8]}
    assert compute_accuracy(actual, reference) == pytest.approx((0.5, 0.8))


def test_extrapolate_seconds_scales_by_gradient_count():
    run = nuts.Run(None, np.array([[30] * 10 + [7] * 100]), run_seconds=1.0)
    seconds = estimates.extrapolate_seconds(run, nuts.Peer.parse("dense/parallel/10"))
    assert seconds == pytest.approx(4 * (300 + 7000) / 1000)


def test_nuts_report_uses_medians_the_best_peer_and_the_latest_record(tmp_path):
    path = tmp_path / "runs.jsonl"
    shared = {
        "name": "radon",
        "rows": 919,
        "parameters": 89,
        "seconds": 1,
        "rho": 1,
        "warnings": [],
    }
    shared["moments"] = load_reference("radon")
    runs = [("jaxsample", *pair) for pair in [(0, 1), (0, 300), (1, 100), (2, 900)]]
    for sampler, key, rate in [*runs, ("a/b/1", 0, 200), ("c/d/1", 0, 50)]:
        records.append_record(path, shared | {"sampler": sampler, "key": key, "rate": rate}, "rate")
    report = compare_nuts.format_report(records.read_records(path))
    assert "| 300 (100 to 900) | 1 | 200 | 1 | a/b/1 | 1.5x | ≥ 2x | **missed** |" in report
    assert "| 0.00, 1.00 | 0 of 3 | met |" in report


def test_network_report_and_plot(tmp_path):
    path = tmp_path / "runs.jsonl"
    shared = {"name": "airfoil", "key": 0, "coverage": 0.9, "warnings": []}
    for sampler, density, seconds in [
        ("jaxsample", 0.6, 4),
        ("ensemble", 0.7, 1),
        ("mclmc", 0.5, 9),
    ]:
        run = {"sampler": sampler, "log_density": density, "seconds": seconds}
        records.append_record(path, shared | run, "seconds")
    report = compare_ensembles.report(records.read_records(path))
    assert "| **missed** | +0.100 in 0.444x: met | met |" in report
    compare_ensembles.plot(records.read_records(path), tmp_path / "scores.png")
    assert (tmp_path / "scores.png").stat().st_size > 1000


def test_true_predictions_have_the_expected_log_density_and_coverage():
    rng, count = np.random.default_rng(0), 40_000
    task = TASKS["airfoil"](0)._replace(predict=lambda params, x: params + x)
    normal = task._replace(test=(np.zeros((count, 2)), rng.normal(size=count)))
    assert score_draws(normal, np.zeros((1, 1, 2))) == pytest.approx(
        (-stats.norm.entropy(), 0.9), 0.012
    )
    probabilities = np.array([0.7, 0.25, 0.05])
    rows = np.zeros((count, 3)), rng.choice(3, count, p=probabilities)
    actual = score_draws(task._replace(train=rows, test=rows), np.log(probabilities)[None, None])
    assert actual == pytest.approx((-stats.entropy(probabilities), 0.9), 0.02)


@pytest.mark.parametrize(
    ("shift", "scale", "should_fail"), [(0, 1, False), (0.4, 1, True), (0, 1.3, True)]
)
def test_calibration_detects_a_wrong_mean_or_sd(shift, scale, should_fail):
    quantiles = stats.norm.cdf(np.random.default_rng(0).normal(shift, scale, (200, 5)))
    p = calibration.compute_p_values(quantiles)
    assert (p.min() * p.size < calibration.FALSE_ALARM_RATE) == should_fail


def test_row_status_uses_the_median():
    row = str(Row("Work", "Peer", "1 s", np.array([1.0, 9, 1.5]), 2))
    assert "| 1.5x rate (1 to 9) | ≥ 2x | **missed** |" in row
