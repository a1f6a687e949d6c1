"""`sample_posterior` on networks, compared with an ensemble and samplers that start from it.

Each run is a new process, and its time includes compilation and any ensemble. A key also picks the
split. `jaxsample` is given the initializer, `jaxsample-plain` one draw of it, and
`jaxsample-approximate` has exact=False. `mclmc=0.1` sets MCLMC's energy tolerance, `ensemble=0.01`
a learning rate, and `sghmc=1e-4` or `csmala=1e-4` a step size. The large tasks run only the
methods that use minibatches.
"""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxsample as js
from benchmarks import records
from benchmarks.measure import format_number
from benchmarks.networks import LARGE_TASKS, TASKS, peers, score_draws
from benchmarks.records import compute_median, format_median, format_status
from benchmarks.runs import OURS, record_fit

_PLAIN, _APPROXIMATE = f"{OURS}-plain", f"{OURS}-approximate"
_METHODS = [OURS, _PLAIN, _APPROXIMATE, "ensemble", *peers.SAMPLERS]
_MINIBATCH_METHODS = _APPROXIMATE, "ensemble", "sghmc"
_ALL_TASKS = TASKS | LARGE_TASKS


class Recipe(NamedTuple):
    """The peers' settings on one task."""

    fit_steps: int
    learning_rate: float
    gradients: int  # for each chain
    mclmc: float  # the variance of the energy's error, for each weight
    sghmc: float
    csmala: float


RECIPES = {
    "airfoil": Recipe(15_000, 0.03, 40_000, 0.01, 1e-4, 1e-5),
    "bikesharing": Recipe(15_000, 0.03, 16_000, 1, 2e-5, 1e-5),
    "diamonds": Recipe(15_000, 0.03, 16_000, 1, 2e-5, 1e-5),
    "concrete": Recipe(15_000, 0.03, 40_000, 0.01, 1e-4, 1e-5),
    "computers": Recipe(15_000, 0.03, 16_000, 1, 2e-5, 1e-5),
    "digits": Recipe(3000, 0.01, 8000, 5e-4, 2e-3, 1e-2),
    "convolutional": Recipe(2000, 0.01, 4000, 0.01, 1e-3, 1e-2),
    "air_times": Recipe(40_000, 0.006, 50_000, np.nan, 6e-6, np.nan),
    "carriers": Recipe(40_000, 0.02, 50_000, np.nan, 1e-5, np.nan),
}


def _run_peer(key, task, recipe, sampler, effort):
    method, _, setting = sampler.partition("=")
    fit_key, key = jax.random.split(key)
    if method == "ensemble":
        members = peers.fit_members(
            fit_key, task, round(effort * recipe.fit_steps), float(setting or recipe.learning_rate)
        )
        return jax.tree.map(lambda x: np.asarray(x)[:, None], members)
    members = peers.fit_members(fit_key, task, recipe.fit_steps, recipe.learning_rate)
    setting = float(setting or getattr(recipe, method))
    return peers.SAMPLERS[method](key, task, members, round(effort * recipe.gradients), setting)


def measure(name, sampler, seed, effort=1.0):
    task, key = _ALL_TASKS[name](seed), jax.random.key(seed)
    if sampler.startswith(OURS):
        params = task.init(jax.random.fold_in(key, 1)) if sampler == _PLAIN else task.init
        arguments = key, task.loss_fn, params, task.train
        found, result = record_fit(
            lambda: js.sample_posterior(
                *arguments, log_prior=task.log_prior, exact=sampler != _APPROXIMATE
            )
        )
        draws = result.draws
    else:
        seconds, draws = records.time_first_call(
            lambda: _run_peer(key, task, RECIPES[name], sampler, effort)
        )
        found, sampler = {"seconds": seconds}, sampler if effort == 1 else f"{sampler} x{effort:g}"
    return (
        {"name": name, "sampler": sampler, "key": seed} | found | score_draws(task, draws)._asdict()
    )


def _best(by_sampler, method):
    """The runs of a peer's best setting, at its usual effort."""
    found = [runs for s, runs in by_sampler.items() if s.startswith(method) and " x" not in s]
    return max(found, key=lambda runs: np.nan_to_num(_score(runs), nan=-np.inf), default=None)


def _score(runs):
    return compute_median(runs, "log_density")


def _format_time_target(ours, peer):
    """Whether `ours` reaches the score of `peer` in half its time."""
    if not peer:
        return ""
    gain = _score(ours) - _score(peer)
    ratio = compute_median(ours, "seconds") / compute_median(peer, "seconds")
    return f"{gain:+.3f} in {format_number(ratio)}x: {format_status(gain >= 0 and ratio <= 0.5)}"


def _format_gain_target(ours, peer, minimum):
    gain = peer and _score(ours) - _score(peer)
    return f"{gain:+.3f}: {format_status(gain >= minimum)}" if peer else ""


def _format_quality(ours):
    warned = sum(bool(run["warnings"]) for run in ours)
    is_covered = 0.87 <= compute_median(ours, "coverage") <= 0.93
    return format_status(is_covered), f"{warned} of {len(ours)}"


def _list_exact_targets(ours, by_sampler):
    ensemble = _best(by_sampler, "ensemble")
    is_above = format_status(_score(ours) > _score(ensemble)) if ensemble else ""
    return ours[0]["sampler"], is_above, _format_time_target(ours, _best(by_sampler, "mclmc"))


def _list_approximate_targets(ours, by_sampler, is_large):
    if not is_large:
        return _format_gain_target(ours, by_sampler.get(OURS), -0.03), "", ""
    ensembles = [runs for sampler, runs in by_sampler.items() if sampler.startswith("ensemble")]
    # The quickest of those that took at least as long.
    ensemble = min(
        (x for x in ensembles if compute_median(x, "seconds") >= compute_median(ours, "seconds")),
        key=lambda runs: compute_median(runs, "seconds"),
        default=None,
    )
    sghmc = _best(by_sampler, "sghmc")
    return "", _format_gain_target(ours, ensemble, 0.02), _format_time_target(ours, sghmc)


def report(grouped):
    scores, exact, approximate = [], [], []
    for name in _ALL_TASKS:
        for sampler, runs in grouped[name].items():
            density = format_median(runs, "log_density", "{:.3f}".format)
            coverage, seconds = (
                compute_median(runs, "coverage"),
                format_number(compute_median(runs, "seconds")),
            )
            scores.append((name, sampler, density, f"{coverage:.1%}", seconds))
            if sampler == _APPROXIMATE:
                cells = _list_approximate_targets(runs, grouped[name], name in LARGE_TASKS)
                approximate.append((name, *cells, *_format_quality(runs)))
            elif sampler.startswith(OURS):
                cells = _list_exact_targets(runs, grouped[name])
                exact.append((name, *cells, *_format_quality(runs)))
    quality = "Covers 87% to 93%", "Runs that warned"
    tables = {
        ("Task", "Method", "Held-out log density", "90% coverage", "Seconds"): scores,
        ("Task", "Call", "Above the ensemble", "MCLMC's score in half its time", *quality): exact,
        (
            "Task, with exact=False",
            "Within 0.03 of exact",
            "0.02 above an ensemble given the same time",
            "SGHMC's score in half its time",
            *quality,
        ): approximate,
    }
    return "\n\n".join(records.format_table(*table) for table in tables.items() if table[1])


def plot(grouped, path, names=_ALL_TASKS):
    """Score against time. A line joins one setting's efforts."""
    from matplotlib.figure import Figure

    names = [name for name in names if grouped[name]]
    picture = Figure((max(3.2 * len(names), 6.4), 3.4), layout="constrained")
    legend = {}
    for name, axes in zip(names, picture.subplots(1, len(names), squeeze=False)[0], strict=True):
        lines = {}
        for sampler, runs in grouped[name].items():
            lines.setdefault(sampler.split()[0], []).append(
                (compute_median(runs, "seconds"), _score(runs))
            )
        for setting, points in lines.items():
            method = setting.partition("=")[0]
            style = f"C{_METHODS.index(method)}{'*' if method.startswith(OURS) else '.'}-"
            (legend[method],) = axes.plot(*np.transpose(sorted(points)), style, markersize=10)
        axes.set(title=name, xlabel="Seconds")
        axes.set_xlim(left=0)
    picture.supylabel("Held-out log density", fontsize="medium")
    picture.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    picture.savefig(path, dpi=120)


def main(arguments=None):
    parser = records.make_parser(__doc__, "networks", _ALL_TASKS)
    parser.add_argument("--samplers", nargs="+", default=_METHODS)
    parser.add_argument("--efforts", nargs="+", type=float, default=[1], help="scale peers' steps")
    parser.add_argument("--plot", type=Path, help="where to save the plot of score against time")
    options = parser.parse_args(arguments)
    for name, key, sampler in product(options.only, options.keys, options.samplers):
        if name in LARGE_TASKS and not sampler.startswith(_MINIBATCH_METHODS):
            continue
        for effort in [1] if sampler.startswith(OURS) else options.efforts:
            record = records.call_in_subprocess(measure, name, sampler, key, effort)
            records.append_record(options.records, record, "log_density")
    records.print_report(options.records, report)
    if options.plot:
        plot(records.read_records(options.records), options.plot, options.only)
