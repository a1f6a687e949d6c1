"""Draws for NumPy users, in float64 and from a NumPy generator.

They come in chunks of a fixed size, so a new count compiles nothing.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsample._core.checks import check_count
from jaxsample.spd._engine.dispatch import preserve_precision
from jaxsample.spd._inputs import check_output_size
from jaxsample.spd._linalg.covariance import Covariance, LowRank, get_dimension
from jaxsample.spd._linalg.dense import FactoredMean, count_nan_matrices
from jaxsample.spd._spectrum.draws import DrawConfig
from jaxsample.spd._spectrum.plan import tabulate_routes
from jaxsample.spd.gaussian import check_dense_arguments, raise_for_invalid_draws, sample_matrices
from jaxsample.spd.wrapped import raise_for_invalid_wrapped_draws, sample_wrapped_matrices

type Generator = np.random.RandomState | np.random.Generator
type Seed = int | Generator | None

_CHUNK_ENTRIES, _MAX_CHUNK_ENTRIES = 2**13, 2**22
_MIN_CHUNK, _MAX_CHUNK = 32, 512


def make_generator(random_state: Seed) -> Generator:
    """As in scikit-learn, None means NumPy's global state, which np.random.seed controls."""
    if random_state is None or random_state is np.random:
        return np.random.default_rng(np.frombuffer(np.random.bytes(16), np.uint32))
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return random_state
    return np.random.RandomState(check_count("random_state", random_state, minimum=0))


def _wrap_key(words: Any) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@partial(jax.jit, static_argnames="config")
def _draw_gaussian_chunk(
    words: Array, sigma: Array, factored_mean: FactoredMean, config: DrawConfig
) -> Array:
    return sample_matrices(_wrap_key(words), sigma, factored_mean, config)[0]


@partial(jax.jit, static_argnames="size")
def _draw_wrapped_chunk(words: Array, mean: Array, cov: Covariance, size: int) -> Array:
    return sample_wrapped_matrices(_wrap_key(words), mean, cov, (size,))[0]


def draw_matrices(
    rng: Generator, count: int, mean: np.ndarray, scale: Covariance, method: str = "auto"
) -> np.ndarray:
    """From the Riemannian Gaussian if `scale` is a scalar, and otherwise from the wrapped one."""
    check_output_size(count, mean.nbytes)
    is_wrapped = isinstance(scale, LowRank) or scale.ndim > 0
    size = min(max(_MIN_CHUNK, _CHUNK_ENTRIES // mean.size), _MAX_CHUNK)
    if is_wrapped and not isinstance(scale, LowRank):
        size = max(size, get_dimension(scale))  # each chunk factors the covariance again
    size = min(size, max(1, _MAX_CHUNK_ENTRIES // mean.size))
    out = np.empty((count, *mean.shape), mean.dtype)
    keys = np.frombuffer(rng.bytes(8 * -(-count // size)), np.uint32).reshape(-1, 2)
    with preserve_precision(mean):
        chunk = partial(_draw_wrapped_chunk, mean=mean, cov=scale, size=size)
        if count and not is_wrapped:
            _, sigma, factored_mean, config = check_dense_arguments(
                _wrap_key(keys[0]), mean, scale, size, method
            )
            if config.n == 2:  # both of its envelopes compile about as fast as one
                config = config._replace(routes=tabulate_routes(2, config.beta, method))
            chunk = partial(
                _draw_gaussian_chunk, sigma=sigma, factored_mean=factored_mean, config=config
            )
        for start, words in zip(range(0, count, size), keys, strict=False):
            out[start : start + size] = np.asarray(chunk(words))[: count - start]
    if invalid_count := int(count_nan_matrices(out)):
        (raise_for_invalid_wrapped_draws if is_wrapped else raise_for_invalid_draws)(
            mean, scale, invalid_count
        )
    return out
