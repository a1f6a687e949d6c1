"""Time every public call at sizes that nothing was tuned to, and at ten times those sizes.

python -m benchmarks.survey [group ...]

Calls get NumPy input, as users give it. A time is a median of three calls, or one call for a long
fit. Memory is the increase in the process's resident size during a large call, its result included.
"""

import ctypes
import sys
import tempfile
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
lazy import numpyro
lazy import numpyro.distributions as dist

import jaxsample as js
from benchmarks.matrices import KEY, enable_precision, make_mean
from benchmarks.matrix_models import sample_around
from benchmarks.measure import format_duration, run_groups, time_call, time_interleaved
from benchmarks.posteriors import (
    build_network_sampler,
    compute_total_loss,
    logistic_loss,
    make_logistic_data,
)
from examples.paper_model import LOSS, apply_network, init_network, make_data
from jaxsample import posterior, spd
from jaxsample.interop import pyriemann as drop_in
from jaxsample.interop.optax import metropolis
lazy from jaxsample.interop.numpyro import RiemannianGaussian, WrappedGaussian, sample_model
lazy from jaxsample.interop.sklearn import (
    GaussianClassifier,
    GaussianMixture,
    GaussianOutlierDetector,
)

_NUM_FEATURES = 9

HEADER = (
    "| Call | Size | First call | Warm call | Under jit | At 10x the size | Peak memory there |\n"
    + "|---" * 7
    + "|"
)


def _measure_seconds_and_peak_bytes(call):
    import psutil

    process, is_finished = psutil.Process(), threading.Event()
    if sys.platform == "linux":  # or glibc would reuse the memory that earlier calls freed
        ctypes.CDLL(None).malloc_trim(0)
    sizes = [process.memory_info().rss]

    def poll_memory():
        while not is_finished.wait(0.002):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    seconds, _result = time_call(call)
    sizes.append(process.memory_info().rss)
    is_finished.set()
    thread.join()
    return seconds, max(sizes) - sizes[0]


def measure_row(name, size, unit, prepare, with_jit=False, rounds=3):
    """`prepare(size)` returns a function and its arguments."""
    (function, *arrays), large = prepare(size), partial(*prepare(10 * size))
    jitted = [partial(jax.jit(function), *jax.device_put(arrays))] if with_jit else []
    small, *traced = time_interleaved(
        partial(function, *arrays), *jitted, rounds=rounds, pause_seconds=0
    )
    time_call(large)
    seconds, peaks = np.transpose([_measure_seconds_and_peak_bytes(large) for _ in range(rounds)])
    cells = (
        name,
        f"{size:,} {unit}",
        f"{small.first_call_seconds:.1f} s",
        format_duration(small.seconds),
        f"{np.median(traced[0].seconds / small.seconds):.1f}x" if with_jit else "",
        f"{np.median(seconds / small.seconds):.1f}x",
        f"{peaks.max() / 1e6:.0f} MB",
    )
    return f"| {' | '.join(cells)} |"


def _survey_matrix_calls(n, dtype, size):
    mean, sigma, beta = make_mean(n, dtype), np.finfo(dtype).dtype.type(n**-0.5), 1 + ("x" in dtype)
    cov = np.eye(n + beta * n * (n - 1) // 2, dtype=sigma.dtype) / n

    def sample_stack(size):
        return np.asarray(js.sample_gaussian(KEY, mean, sigma, size))

    def prepare_sampler(function, *arguments, **options):
        return lambda size: (lambda key: function(key, *arguments, size, **options), KEY)

    def prepare_scan(size):
        draw = partial(js.sample_gaussian, mean=mean, sigma=sigma)
        return jax.jit(partial(jax.lax.map, draw)), jax.random.split(KEY, size)

    calls = {
        "`sample_gaussian`": prepare_sampler(js.sample_gaussian, mean, sigma),
        "The same, one at a time in `scan`": prepare_scan,
        "`sample_factored`": prepare_sampler(spd.sample_factored, mean, sigma),
        "`sample_r`": prepare_sampler(spd.sample_r, n, sigma, beta=beta),
        "`sample_wrapped`": prepare_sampler(spd.sample_wrapped, mean, cov),
        "`log_prob`": lambda s: (spd.log_prob, sample_stack(s), mean, sigma),
        "`wrapped_log_prob`": lambda s: (spd.wrapped_log_prob, sample_stack(s), mean, cov),
        "`distance`, in pairs": lambda s: (spd.distance, sample_stack(s), sample_stack(s)[::-1]),
        "`log_map`": lambda s: (spd.log_map, sample_stack(s), mean),
        "`exp_map`": lambda s: (spd.exp_map, np.asarray(spd.log_map(sample_stack(s), mean)), mean),
        "`fit`": lambda s: (spd.fit, sample_stack(s)),
    }
    for name, prepare in calls.items():
        yield measure_row(
            f"{name}, n = {n}, {dtype}", size, "matrices", prepare, "scan" not in name
        )
    yield measure_row(
        f"`fit_wrapped`, n = {n}, {dtype}",
        size,
        "matrices",
        lambda s: (spd.fit_wrapped, sample_stack(s)),
    )


def survey_matrices():
    for n, dtype, size in [(7, "float32", 9001), (19, "complex128", 281)]:
        with enable_precision(dtype):
            yield from _survey_matrix_calls(n, dtype, size)


def survey_spectra():
    def prepare_sweeps(size):
        r = spd.sample_r(KEY, 11, 0.3, size)
        return jax.vmap(partial(js.slice_r, sigma=0.3)), jax.random.split(KEY, size), r

    def prepare_normalizers(size):
        return jax.vmap(partial(spd.log_normalizer, 41)), jnp.linspace(0.01, 1, size)

    yield measure_row("`rejection_r2`", 130_003, "pairs", lambda s: (js.rejection_r2, KEY, 1, s))
    yield measure_row("`slice_r` under vmap, n = 11", 433, "chains", prepare_sweeps, True)
    yield measure_row(
        "`log_normalizer` under vmap, n = 41", 1009, "values of σ", prepare_normalizers, True
    )


def survey_estimators():
    means = sample_around(make_mean(13, float), 3)

    def sample_classes(size):
        x = np.concatenate([sample_around(mean, size // 3, k + 1) for k, mean in enumerate(means)])
        return x, np.arange(len(x)) // (size // 3)

    def classify(x, y):
        return GaussianClassifier().fit(x, y).predict(x)

    def detect_outliers(x):
        return GaussianOutlierDetector().fit(x).compute_p_values(x)

    wrapped = WrappedGaussian(means[0], np.full(13 * 14 // 2, 0.1))
    mixture = spd.Mixture(np.ones(3) / 3, means, sigmas=np.full(3, 0.3))
    for name, prepare in {
        "The drop-in": lambda s: (drop_in.sample_gaussian, s, means[0], 1.0),
        "`make_gaussian_blobs`": lambda s: (drop_in.make_gaussian_blobs, s, 13),
        "`make_matrices`": lambda s: (drop_in.make_matrices, s, 13, "spd"),
        "`make_outliers`": lambda s: (drop_in.make_outliers, s, means[0], 0.3),
        "`RiemannianGaussian.sample`": lambda s: (
            RiemannianGaussian(means[0], 0.3).sample,
            KEY,
            (s,),
        ),
        "`WrappedGaussian.log_prob`": lambda s: (wrapped.log_prob, sample_classes(s)[0]),
        "`GaussianOutlierDetector`, fit and p-values": lambda s: (
            detect_outliers,
            sample_around(means[0], s),
        ),
        "`fit_mixture` of 3": lambda s: (spd.fit_mixture, KEY, sample_classes(s)[0], 3),
        "`Mixture.log_prob`": lambda s: (mixture.log_prob, sample_classes(s)[0]),
        "`Mixture.sample`": lambda s: (mixture.sample, KEY, s),
        "`GaussianMixture`, wrapped": lambda s: (
            GaussianMixture(3, law="wrapped", random_state=0).fit,
            sample_classes(s)[0],
        ),
        "`GaussianClassifier`, fit and predict": lambda s: (classify, *sample_classes(s)),
    }.items():
        yield measure_row(f"{name}, n = 13", 633, "matrices", prepare)
    transfer = drop_in.make_classification_transfer
    yield measure_row("`make_classification_transfer`", 633, "matrices", lambda s: (transfer, s))


def survey_kernels():
    params = jax.tree.map(jnp.asarray, init_network(0, 53))
    settings = {"inverse_temperature": 1e4, "rho": 0.07}

    def prepare_step(batch):
        sampler = build_network_sampler(200_003, batch)
        return js.csmala_step, KEY, sampler.init(params, KEY), sampler

    def prepare_optax_step(size):
        data = make_data(size, 0.02)
        sampler = metropolis(KEY, optax.adam(1e-3), inverse_temperature=1.0, noise_scale=1e-3)

        def update(params, state, data):
            value, grads = jax.value_and_grad(compute_total_loss)(params, data)
            return sampler.update(
                grads, state, params, value=value, value_fn=compute_total_loss, data=data
            )

        return jax.jit(update), params, sampler.init(params), data

    def compute_risk(params, data):
        batch = posterior.bernoulli_batch(KEY, len(data[0]), 0.07)
        return posterior.corrected_risk(LOSS, params, data, batch, zeta=0.5, **settings)

    def compute_uncorrected_risk(params, data):
        batch = posterior.bernoulli_batch(KEY, len(data[0]), 0.07)
        return posterior.uncorrected_risk(LOSS, params, data, batch, rho=0.07)

    def prepare_run(wrap_kernel, run=js.run):
        sampler = wrap_kernel(build_network_sampler(20_011, 503))
        return lambda s: (partial(run, num_draws=20, num_chains=s), KEY, sampler, params)

    yield measure_row("`csmala_step`", 1303, "examples a batch", prepare_step)
    yield measure_row("`interop.optax.metropolis`", 1303, "examples", prepare_optax_step)
    for name, function in {
        "`bernoulli_batch` and `corrected_risk`": compute_risk,
        "`bernoulli_batch` and `uncorrected_risk`": compute_uncorrected_risk,
        "`balanced_zeta`": partial(posterior.balanced_zeta, LOSS, **settings),
        "`control_variate`": partial(posterior.control_variate, "taylor1", LOSS),
    }.items():
        yield measure_row(
            name, 23_003, "examples", lambda n, f=function: (f, params, make_data(n, 0.02)), True
        )
    yield measure_row(
        "`run` of `CsMALA`, 20 steps", 3, "chains", prepare_run(lambda kernel: kernel)
    )
    pure = prepare_run(lambda kernel: kernel, js.chains.run_pure)
    yield measure_row("`run_pure`, the same", 3, "chains", pure)
    exact = partial(posterior.ExactSampler, num_steps=3)
    yield measure_row("`run` of `ExactSampler`, 20 draws", 3, "chains", prepare_run(exact))


def _logistic_model(x, y):
    weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def _mixture_model(y):
    shift = numpyro.sample("shift", dist.HalfNormal(5))
    with numpyro.plate("rows", len(y)):
        label = numpyro.sample("label", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(shift * label), obs=y)


def _compute_standard_normal_prior(params):
    return jax.scipy.stats.norm.logpdf(params).sum()


def _bimodal_loss(params, y):
    return ((params[0] ** 2 - y) ** 2 + (params[1] - params[0]) ** 2) / 2


def _prepare_logistic(row_count, function=js.sample_posterior, **options):
    options["log_prior"] = _compute_standard_normal_prior
    call = partial(function, KEY, logistic_loss, np.zeros(_NUM_FEATURES), **options)
    return call, make_logistic_data(row_count, _NUM_FEATURES)


def _fit_logistic(row_count, **options):
    return partial(*_prepare_logistic(row_count, **options))()


def survey_posteriors():
    def prepare_model(row_count):
        return sample_model, KEY, _logistic_model, make_logistic_data(row_count, _NUM_FEATURES)

    def prepare_warm_start(row_count):
        return _prepare_logistic(row_count, warm_start=_fit_logistic(row_count))

    def prepare_sharded(row_count):
        call, data = _prepare_logistic(row_count)
        mesh = jax.make_mesh((jax.device_count(),), ("rows",))
        return lambda data: call(posterior.shard_rows(data, mesh)), data

    for name, prepare in {
        "`sample_posterior`, logistic": _prepare_logistic,
        "The same with `shard_rows`": prepare_sharded,
        "The same with `warm_start`": prepare_warm_start,
        "`sample_model`, the same": prepare_model,
        "`run_warmup`, the same": partial(_prepare_logistic, function=posterior.run_warmup),
        "`extend_draws(1000)`": lambda size: (_fit_logistic(size).extend_draws, 1000),
        "`estimate_log_evidence`": lambda size: (_fit_logistic(size).estimate_log_evidence,),
    }.items():
        yield measure_row(name, 17_011, "examples", prepare, rounds=1)


def survey_traced():
    def prepare_fits(count):
        call, data = _prepare_logistic(count * 83)
        data_sets = jax.tree.map(lambda x: x.reshape(count, 83, *x.shape[1:]), data)
        return jax.vmap(lambda data: call(data).draws), data_sets

    yield measure_row("`sample_posterior`, logistic", 409, "examples", _prepare_logistic, True)
    yield measure_row("The same under `vmap`, 83 examples", 7, "fits", prepare_fits)
    yield measure_row(
        "The same on the host, 409 examples, 16 draws",
        72,
        "chains",
        lambda count: _prepare_logistic(409, num_chains=count, num_draws=16),
        rounds=1,
    )


def survey_modes():
    def prepare_tempering(row_count):
        y = np.random.default_rng(0).normal(4, 1, row_count)
        options = {"log_prior": _compute_standard_normal_prior, "tempering": True}
        return partial(js.sample_posterior, KEY, _bimodal_loss, np.ones(2), **options), y

    def prepare_discrete_sites(row_count):
        rng = np.random.default_rng(0)
        y = rng.normal(3.0 * (rng.random(row_count) < 0.3))
        return sample_model(KEY, _mixture_model, (y,)).sample_discrete_sites, KEY

    yield measure_row("`tempering=True`, two modes", 211, "examples", prepare_tempering, rounds=1)
    yield measure_row("`sample_discrete_sites`", 211, "examples", prepare_discrete_sites, rounds=1)


def survey_networks():
    def prepare_network(row_count, **options):
        options |= {"log_prior": posterior.gaussian_prior(), "num_draws": 20, "num_chains": 2}
        call = partial(js.sample_posterior, KEY, LOSS, init_network(0, 19), **options)
        return partial(call, num_warmup=1000), make_data(row_count, 0.02)

    name = "`sample_posterior`, a network, 20 draws"
    yield measure_row(name, 1117, "examples", prepare_network, rounds=1)
    inexact = partial(prepare_network, exact=False)
    yield measure_row("The same with `exact=False`", 1117, "examples", inexact, rounds=1)


def survey_results():
    def prepare_draws(function):
        return lambda size: (function, np.random.default_rng(0).normal(size=(4, 1000, size)))

    def prepare_arviz(row_count):
        return (partial(_fit_logistic(row_count).to_arviz, log_likelihood=True),)

    def prepare_load(draw_count):
        _fit_logistic(409, num_draws=draw_count, checkpoint=f"{directory}/{draw_count}")
        return js.chains.load, f"{directory}/{draw_count}"

    for name in ("diagnose", "statistics", "ess", "tail_ess", "r_hat"):
        prepare = prepare_draws(getattr(js.chains.diagnostics, name))
        yield measure_row(f"`diagnostics.{name}`", 173, "entries", prepare)
    yield measure_row("`to_arviz(log_likelihood=True)`", 409, "examples", prepare_arviz)
    with tempfile.TemporaryDirectory() as directory:
        yield measure_row("`chains.load`", 3001, "draws", prepare_load)


def _compute_logits(params, x):
    return apply_network(params, x) * np.arange(7)


def survey_predictions():
    noise = np.random.default_rng(0).normal
    draws = jax.tree.map(
        lambda x: x + noise(0, 0.01, (2, 503, *x.shape)).astype("f"), init_network(0, 53)
    )
    for name, function in {
        "`predictive`": partial(posterior.predictive, apply_network),
        "`predictive` with noise": partial(posterior.predictive, apply_network, noise_scale=0.02),
        "`uncertainty`": partial(posterior.uncertainty, apply_network, noise_scale=0.02),
        "`credible_ball`": partial(posterior.credible_ball, apply_network),
        "`class_probabilities` of 7": partial(posterior.class_probabilities, _compute_logits),
        "`log_predictive_density`": lambda draws, x: posterior.log_predictive_density(
            LOSS, draws, (x, x)
        ),
    }.items():
        yield measure_row(
            f"{name}, 1,006 draws",
            263,
            "inputs",
            lambda s, f=function: (f, draws, np.linspace(-1, 1, s)),
        )


if __name__ == "__main__":
    run_groups(__doc__, HEADER, [x for name, x in globals().items() if name.startswith("survey_")])
