"""Funnels, large hierarchies and heavy tails. NUTPIE_PYTHON names an interpreter with nutpie."""

import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxsample as js
from benchmarks.measure import Row, format_number
from benchmarks.models import compute_accuracy, compute_moments, compute_quantities
from benchmarks.models.funnel_references import SOLVERS, TAIL_PROBABILITY, load_hierarchy_reference
from benchmarks.models.funnels import HIERARCHIES
from benchmarks.records import call_in_subprocess, compute_median
from benchmarks.runs import compute_min_ess, record_fit, set_precision

NUM_KEYS = 5
_FORMS = {True: "centered", False: "non-centered"}


def _fit_hierarchy(name, is_centered, seeds):
    """One record for each key. Only the first call compiles."""
    problem, records = set_precision(HIERARCHIES[name](is_centered)), []
    fit = partial(js.sample_posterior, log_prior=problem.log_prior)
    for seed in seeds:
        record, result = record_fit(partial(fit, jax.random.key(seed), *problem[:3]))
        values = compute_quantities(problem, result.draws)
        record |= {
            "ess": compute_min_ess(values),
            "gradients": result.stats["n_steps"].sum(),
            "warmup_gradients": 4 * result.settings.warmup_gradients,
            "moments": compute_moments(values),
            "log_scale": values["log_scale"].reshape(*result.batch_sizes.shape, -1)[..., 0],
        }
        records.append(record)
    return records


def _compute_rates(records):
    return np.array([record["ess"] / record["seconds"] for record in records])


def _describe_fits(name, records):
    moments, quantile = load_hierarchy_reference(name)
    errors = np.array([compute_accuracy(record["moments"], moments) for record in records])
    tail = np.mean([record["log_scale"] < quantile for record in records])
    gradients, warmup = (
        format_number(np.median([record[field] / record["ess"] for record in records]))
        for field in ("gradients", "warmup_gradients")
    )
    return (
        f"{sum(bool(record['warnings']) for record in records)} warned; means within "
        f"{errors[:, 0].max():.2f} sd, sds within {abs(errors[:, 1] - 1).max():.0%}; tail mass "
        f"{tail:.2%}; {gradients} + {warmup} gradients for each effective draw"
    )


def measure_funnels():
    """Each form against the other. The tail mass is below the scale's true 1% quantile."""
    for name in SOLVERS:
        fits = {
            form: call_in_subprocess(_fit_hierarchy, name, form, range(NUM_KEYS)) for form in _FORMS
        }
        for form, records in fits.items():
            ratios = _compute_rates(records) / _compute_rates(fits[not form])
            later = f"later calls {format_number(np.median(ratios[1:]))}x"
            yield Row(
                f"{name}, {_FORMS[form]}: {_describe_fits(name, records)}",
                f"the {_FORMS[not form]} form; {later}",
                f"{format_number(_compute_rates(records)[0])} ESS/s",
                ratios[0],
                1 / 1.5 if form else None,
                first_call_seconds=records[0]["seconds"],
            )


def _run_nutpie(name, seed):
    """On the centered form, which suits groups with many rows."""
    levels, covariates, y = HIERARCHIES[name](True).data
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory, "data.npz"), Path(__file__).with_name("nutpie_peer.py")
        np.savez(path, levels=list(levels.values()), covariates=covariates, y=y)
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={directory}"}  # no cache
        command = [os.environ["NUTPIE_PYTHON"], "-P", script, path, str(seed)]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def _compare_with_nutpie(name, forms, target, num_keys):
    """Each run is a new process."""
    seeds = range(num_keys * ("NUTPIE_PYTHON" in os.environ))
    peers = [_run_nutpie(name, seed) for seed in seeds]
    for form in forms if peers else ():
        records = [call_in_subprocess(_fit_hierarchy, name, form, [seed])[0] for seed in seeds]
        rates, warned = _compute_rates(records), sum(bool(x["warnings"]) for x in records)
        ess, seconds, compile_seconds = (
            compute_median(peers, field) for field in ("ess", "seconds", "compile_seconds")
        )
        yield Row(
            f"{name}, {_FORMS[form]}: ESS {compute_median(records, 'ess'):,.0f}, {warned} warned",
            f"nutpie: ESS {ess:,.0f} in {seconds:.0f} s, of which {compile_seconds:.0f} s compile",
            f"{format_number(np.median(rates))} ESS/s",
            rates / _compute_rates(peers),
            target,
            first_call_seconds=compute_median(records, "seconds"),
        )


def measure_many_groups():
    yield from _compare_with_nutpie("chemistry_scores", [True], target=3, num_keys=NUM_KEYS)


def measure_crossed_factors():
    yield from _compare_with_nutpie("insteval", _FORMS, target=2, num_keys=1)


def _compute_student_density(degrees, is_joint, x):
    squares, count = (x @ x, len(x)) if is_joint else (x * x, 1)
    return -(degrees + count) / 2 * jnp.log1p(squares / degrees).sum()


def measure_heavy_tails():
    """The worst coordinate's mass beyond the two-sided 1% quantiles, over five default calls."""
    for degrees in (1.0, 1.5):
        for size, is_joint in ((1, False), (10, False), (10, True)):
            prior = jax.tree_util.Partial(partial(_compute_student_density, degrees, is_joint))
            arguments = lambda x, row: row, np.zeros(size, "f"), np.zeros(1, "f")
            draws = np.concatenate(
                [
                    js.sample_posterior(jax.random.key(seed), *arguments, log_prior=prior).draws
                    for seed in range(NUM_KEYS)
                ]
            )
            masses = (abs(draws) > stats.t.isf(TAIL_PROBABILITY / 2, degrees)).mean((0, 1))
            worst = masses[np.argmax(abs(masses - TAIL_PROBABILITY))]
            kind = "multivariate" if is_joint else "independent"
            yield Row(
                f"Student-t with {degrees:g} degrees of freedom, {size} {kind}",
                "the true mass, 1%",
                f"{worst:.2%}",
                1 + abs(worst / TAIL_PROBABILITY - 1),
                1.25,
                is_cost=True,
                metric="error",
            )


GROUPS = [measure_funnels, measure_many_groups, measure_crossed_factors, measure_heavy_tails]
