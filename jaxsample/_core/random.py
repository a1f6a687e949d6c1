"""Fast counter-based random streams, derived from whatever key the user gave."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxsample._core.loops import materialize_tree
from jaxsample._core.math import compute_positive_log, compute_sine_and_cosine

# The first bits of the fractions of square roots, as in SHA-2.
_ROOTS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71])
_ODD_MULTIPLIERS = (_ROOTS % 1 * 2**32).astype(np.uint32).reshape(5, 4) | np.uint32(1)


class Seeds(NamedTuple):
    own: Array
    shared: Array  # by all chains


def convert_key_to_seed(key: Array) -> Array:
    """The four words that name a family of streams, from a typed or legacy key of any kind."""
    words = jax.random.key_data(key)
    if words.shape == (2,):
        return jnp.pad(words, 1)  # the other two words are free for `offset_seed`
    return sample_bits(jnp.resize(words, (4,)), 4)


def offset_seed(
    seed: Array,
    major: ArrayLike = 0,
    minor: ArrayLike = 0,
    *,
    step: ArrayLike = 0,
    leapfrog: ArrayLike = 0,
) -> Array:
    """Name another member of the family. Threefry is built to be keyed by consecutive integers.

    `step` and `leapfrog` move the key's own words, so they are for seeds from `derive_stream_seed`.
    """
    for word, count in enumerate((minor, step, leapfrog, major)):
        if not (isinstance(count, int) and count == 0):
            lanes = jnp.broadcast_shapes(seed.shape[:-1], jnp.shape(count))
            seed = jnp.broadcast_to(seed, (*lanes, 4))
            steps = jnp.broadcast_to(jnp.asarray(count).astype(jnp.uint32), lanes)[..., None]
            is_word = lax.broadcasted_iota(np.int32, seed.shape, len(lanes)) == word
            seed = jnp.where(is_word, seed + steps, seed)
    return seed


def derive_stream_seed(seed: Array, stream: ArrayLike) -> Array:
    """A seed far from those of other keys and streams in every word, which compiles to no hash."""
    words = jnp.concatenate([seed, jnp.asarray(stream).astype(jnp.uint32)[None]])
    return (words[:, None] * _ODD_MULTIPLIERS).sum(0, dtype=jnp.uint32)


def mix_uniform(seed: Array, stream: int) -> Array:
    """One float32 uniform from MurmurHash3's finalizer, which compiles to a few scalar operations.

    It serves choices that need only be independent of the state, such as a trajectory's length.
    """
    word: Any = sum(seed[k] * _ODD_MULTIPLIERS[k, stream] for k in range(4))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> shift)) * np.uint32(factor)
    return _convert_to_uniform(word, word, jnp.float32)


def prevent_hoisting(seed: Array) -> Array:
    """XLA would hoist what it can of a hash out of a loop, in dozens of kernels to compile."""
    return materialize_tree(seed)


def _wrap_seed(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry4x32")


def sample_bits(seed: Array, count: int) -> Array:
    return materialize_tree(jax.random.bits(_wrap_seed(seed), (count,), jnp.uint32))


def _sample_words(seed: Array, count: int) -> tuple[Array, ...]:
    """Four arrays of shape (count, lanes). jax.random under vmap would put the lanes first."""

    # The words part at once: if XLA has to build their stack, it does so a thousand times slower.
    def words(seed: Array, counter: Array) -> tuple[Array, ...]:
        hashed = jax.random.key_data(jax.random.fold_in(_wrap_seed(seed), counter))
        return tuple(hashed[k] for k in range(4))

    row = jax.vmap(words, (0, None)) if seed.ndim > 1 else words
    return jax.vmap(row, (None, 0))(seed, jnp.arange(count, dtype=jnp.uint32))


def _convert_to_uniform(high_word: Array, low_word: Array, dtype: DTypeLike) -> Array:
    high = (high_word >> 9).astype(jnp.int32).astype(dtype)
    if high.dtype != jnp.float64:
        return (high + 0.5) * 2.0**-23
    low = (low_word >> 3).astype(jnp.int32).astype(dtype)
    return (high + (low + 0.5) * 2.0**-29) * 2.0**-23


def sample_uniform(seed: Array, count: int, dtype: DTypeLike) -> Array:
    """Draw from the open interval (0, 1). Seeds of shape (lanes, 4) give (count, lanes)."""
    words = _sample_words(seed, count)
    return _convert_to_uniform(words[0], words[1], dtype)


def sample_uniform_pairs(seed: Array, count: int, dtype: DTypeLike) -> Array:
    """Two uniforms from each hash, as one complex number: a CPU kernel has only one output."""
    words = _sample_words(seed, count)
    return lax.complex(
        _convert_to_uniform(words[0], words[1], dtype),
        _convert_to_uniform(words[2], words[3], dtype),
    )


def convert_to_normal_pairs(pairs: Array) -> Array:
    """Box and Muller's transform. It is stored, or each reader would compute it again."""
    eps = jnp.finfo(pairs.dtype).eps
    radius = jnp.sqrt(jnp.maximum(-2 * compute_positive_log(pairs.real), eps))
    sine, cosine = compute_sine_and_cosine(jnp.pi * (pairs.imag - 0.5))
    # Rounding may give exactly 0, which has no sign. The nudge is far below any other value.
    parts = (radius * part + eps**2 for part in (2 * sine * cosine, 1 - 2 * sine * sine))
    return materialize_tree(lax.complex(*parts))


def unpack_pairs(pairs: Array, count: int) -> Array:
    return jnp.concatenate([pairs.real, pairs.imag])[:count]


def sample_normal_pairs(seed: Array, count: int, dtype: DTypeLike) -> Array:
    return convert_to_normal_pairs(sample_uniform_pairs(seed, count, dtype))


def sample_normal(seed: Array, count: int, dtype: DTypeLike) -> Array:
    """Shaped like `sample_uniform`'s result. For a complex dtype, each part has variance 1."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return sample_normal_pairs(seed, count, jnp.finfo(dtype).dtype)
    return unpack_pairs(sample_normal_pairs(seed, -(-count // 2), dtype), count)
