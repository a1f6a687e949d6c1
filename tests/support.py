"""Reference values, and the assertions that compare draws with them.

Seeds are fixed. With a correct sampler and fresh seeds, each comparison would fail with probability
about 1e-5, and the suite's few hundred comparisons together with probability under 1%.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.monitoring
import numpy as np
import pytest
from scipy import stats

ROOT = Path(__file__).parents[1]
MAX_Z = 4.5
MIN_P = 1e-5

# Columns: n, sigma, beta, log Z, E[d²], Var[d²], from the closed forms in extended precision.
REFERENCE = np.loadtxt(ROOT / "tests/data/gaussian_moments.csv", delimiter=",", skiprows=1)


def make_key(seed=0):
    return jax.random.key(seed)


def assert_mean(values, expected):
    """A z-test of the mean of `values`, whose rows must be independent."""
    values = np.asarray(values, float)
    z = (values.mean(0) - expected) / values.std(0) * len(values) ** 0.5
    assert np.all(abs(z) < MAX_Z), f"the mean is off by {z} standard errors"


def assert_distribution(values, cdf):
    assert stats.kstest(np.asarray(values, float), cdf).pvalue > MIN_P


def assert_chain_moments(draws, mean, variance):
    """Test `draws` of shape (chains, draws), which must suffice to detect a 2% error in the sd."""
    errors = np.asarray(draws, float) - mean
    squares = (errors**2).mean(1)
    assert_mean(errors.mean(1), 0)
    assert_mean(squares, variance)
    assert squares.std() / len(squares) ** 0.5 < 0.04 * variance / MAX_Z, "too few draws"


def compute_grid_moments(grid, log_density):
    """Mean and variance by quadrature."""
    weights = np.exp(np.asarray(log_density, float) - np.max(log_density))
    mean = np.average(grid, weights=weights, axis=0)
    return mean, np.average((grid - mean) ** 2, weights=weights, axis=0)


def assert_stein_identity(r, sigma, beta):
    """E[|r|²/σ² − β Σ x coth x] = n, which needs no normalizer."""
    r = np.asarray(r, float)
    lower, upper = np.triu_indices(r.shape[1], 1)
    x = abs(r[:, upper] - r[:, lower]) / 2 + 1e-30
    assert_mean((r**2).sum(1) / sigma**2 - beta * (x / np.tanh(x)).sum(1), r.shape[1])


def make_random_spd(n, beta=1, seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, n, 2 * n + 2))
    root = parts[0] + 1j * parts[1] if beta == 2 else parts[0]
    return root @ root.conj().T / (2 * n)


def apply_matrix_function(function, x):
    values, vectors = np.linalg.eigh(np.asarray(x, np.promote_types(x.dtype, float)))
    return (vectors * function(values)[..., None, :]) @ vectors.conj().mT


def compute_log_map(x, mean):
    """log(M^-½ X M^-½), in NumPy."""
    inverse_root = apply_matrix_function(lambda values: values**-0.5, mean)
    return apply_matrix_function(np.log, inverse_root @ np.asarray(x) @ inverse_root)


@contextmanager
def record_compilations():
    """Yield a list that gains an entry for each executable that XLA compiles."""
    compilations = []

    def on_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(on_event)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(on_event)


def start_python(*args, cwd=ROOT):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    try:
        output, errors = process.communicate(timeout=500)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def run_python(*args, cwd=ROOT):
    return wait_for_output(start_python(*args, cwd=cwd))


def mark_slow(values, slow_values):
    """Parameters for `parametrize`, of which `slow_values` have the marker `slow`."""
    assert set(slow_values) <= set(values)
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow_values)) for x in values]


def jit_unoptimized(function):
    """`jax.jit` without LLVM optimization, for a function that runs briefly."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
