"""Bernoulli batches, drawn and summed block by block in time proportional to their size."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._core.backend import is_accelerator
from jaxsample._core.checks import check_count, check_key, check_scalar
from jaxsample._core.loops import (
    align_size,
    cast_varying_like,
    compute_block_size,
    materialize_tree,
)
from jaxsample._core.pytree import Leaf
from jaxsample._core.random import convert_key_to_seed, offset_seed, prevent_hoisting, sample_bits
from jaxsample.posterior.model.data import MAX_EXAMPLES, BlockSum, Dataset, Shard

_MAX_BATCH_BLOCK = 4096
# The large block nearly always holds a batch of mean 1,000. A power of two would cause
# cache conflicts.
_LARGE_BLOCK, _SMALL_BLOCK = 1088, 128
_TINY_MODEL, _SMALL_MODEL = 2**12, 2**15
_TINY_RHO = 1e-5
_STREAMS_PER_SHARD = 2**20  # each block of a batch takes one


def list_default_block_sizes(n: int, num_params: int = 1) -> tuple[int, ...]:
    """Block sizes that suit any ρ, so that ρ can be traced and changed without compiling."""
    factor = 16 if is_accelerator() else 1
    large, small = factor * _LARGE_BLOCK, factor * _SMALL_BLOCK
    # A small model spends too little on a large block to hide the loop's own cost.
    largest = large * (8 if num_params <= _TINY_MODEL else 4)
    sizes = [largest] if num_params <= _SMALL_MODEL and n > 10 * large else []
    return (*sizes, large, small) if n > large else (min(n, small),)


def get_general_block_size(n: int) -> int:
    """The one of `default_blocks` that serves a model of any size."""
    return list_default_block_sizes(n, _SMALL_MODEL + 1)[0]


def choose_block_size(mean_size: float) -> int:
    """One block size that wastes little on batches of this mean size."""
    return compute_block_size(
        align_size(math.ceil(mean_size + 2.5 * mean_size**0.5)), _MAX_BATCH_BLOCK
    )


def _sample_gaps(seed: Array, count: int, n: Array | int, rho: Array) -> Array:
    """Geometric steps from one chosen index to the next, at most n + 1."""
    words = sample_bits(prevent_hoisting(seed), count)
    exponential = -jnp.log(((words >> 8).astype(jnp.float32) + 1) * 2.0**-24)
    # float32 cannot tell long gaps apart. Their density is locally flat, so unused bits fill in.
    is_tiny = rho < _TINY_RHO
    rate = -jnp.log1p(-rho).astype(jnp.float32) * jnp.where(is_tiny, 256, 1).astype(jnp.float32)
    skipped = jnp.fmin(exponential / rate, jnp.where(is_tiny, 2.0**23, 2.0**31).astype(jnp.float32))
    whole = skipped.astype(jnp.uint32)
    return jnp.minimum(jnp.where(is_tiny, (whole << 8) | (words & 255), whole), n) + 1


def fold_batch(
    update: Callable[[Any, Array, Array], Any],
    total: Any,
    seed: Array,
    n: Array | int,
    rho: Array,
    blocks: tuple[int, ...],
) -> Any:
    """Call `update(total, indices, is_chosen)` on blocks of a Bernoulli(ρ) batch, in O(nρ).

    It goes on until the index passes n, so it never truncates. `blocks` are sizes, descending:
    each serves for as long as the rest of the batch is expected to fill most of it.
    """

    n = jnp.asarray(n, jnp.uint32)

    def take_block(size: int, carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        first, count, total = carry
        gaps = _sample_gaps(offset_seed(seed, 0, count + 1), size, n, rho)
        ends = first + jnp.cumsum(gaps)
        # Sums may wrap around, but only after the first one that passes n.
        ranks = jnp.arange(size, dtype=jnp.int32)
        last = jnp.where(ends >= n, ranks, size - 1).min()
        is_chosen = ranks <= last
        indices = materialize_tree(jnp.where(is_chosen, ends - gaps, first).astype(jnp.int32))
        return ends[last], count + 1, update(total, indices, is_chosen)

    def is_needed(fill: float, carry: tuple[Array, Array, Any]) -> Array:
        remaining = (n - carry[0]).astype(jnp.float32) * rho.astype(jnp.float32)
        return (carry[0] < n) & (remaining >= fill)

    carry = cast_varying_like(
        (_sample_gaps(seed, 1, n, rho)[0] - 1, jnp.int32(0), total), seed, rho
    )
    for size in blocks:
        fill = 0 if size == blocks[-1] else 0.7 * size
        carry = lax.while_loop(partial(is_needed, fill), partial(take_block, size), carry)
    return carry[2]


class Inclusion(NamedTuple):
    """A probability for each example: row i owns kᵢ slots, and is in the batch if any is hit.

    Slots are hit with one probability q, so ρᵢ = 1 − (1 − q)^kᵢ. Leaves are columns of the data.
    """

    probabilities: Leaf  # ρᵢ
    owners: Leaf  # the row of each slot, ascending; unused slots at the end hold −1
    slot_rho: Leaf  # q, once for each shard


def take_rows(rows: Any, indices: Array) -> Any:
    return jax.tree.map(
        lambda x: (
            jnp.asarray(x).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        ),
        rows,
    )


def sum_batch(
    block_sum: BlockSum,
    zero: Any,
    data: Dataset,
    seed: Array,
    rho: Array,
    blocks: tuple[int, ...],
    inclusion: Inclusion | None = None,
) -> Any:
    """Sum over a batch that takes each example with probability `rho`, or with its own."""
    most = data.limit_row_count(blocks[0])
    blocks = tuple(dict.fromkeys(min(size, most) for size in blocks))

    def sum_shard(shard: Shard) -> Any:
        rows, unequal = shard.rows
        own_seed = offset_seed(seed, 0, shard.number * _STREAMS_PER_SHARD)

        def add_rows(total: Any, indices: Array, is_chosen: Array) -> Any:
            return optax.tree.add(total, block_sum(take_rows(rows, indices), is_chosen))

        def add_owners(carry: tuple[Any, Array], slots: Array, is_hit: Array) -> tuple[Any, Array]:
            owners = take_rows(unequal.owners, slots)
            is_new = owners > jnp.concatenate([carry[1][None], owners[:-1]])
            return add_rows(carry[0], jnp.maximum(owners, 0), is_hit & is_new), owners[-1]

        start = cast_varying_like(zero, rows)
        if unequal is None:
            return fold_batch(add_rows, start, own_seed, shard.size, rho, blocks)
        carry, num_slots = (start, jnp.int32(-1)), len(unequal.owners)
        return fold_batch(add_owners, carry, own_seed, num_slots, unequal.slot_rho[0], blocks)[0]

    return data.beside(inclusion).reduce(sum_shard)


def check_rho(rho: Any) -> Any:
    return check_scalar("rho", rho, above=0, at_most=1)


@partial(jax.jit, static_argnames="n")
def _bernoulli_batch(key: Array, n: int, rho: Array) -> Array:
    def mark(mask: Array, indices: Array, _: Array) -> Array:
        return mask.at[indices].set(True)

    return fold_batch(
        mark, jnp.zeros(n, bool), convert_key_to_seed(key), n, rho, list_default_block_sizes(n)
    )


def bernoulli_batch(key: Array, n: int, rho: ArrayLike) -> Array:
    """A boolean mask that takes each of `n` examples independently with probability `rho`.

    It uses O(n·rho) random numbers. The kernels draw the same way, and never form the mask.

    Args:
        key: One random key.
        n: The number of examples.
        rho: A scalar in (0, 1].

    Returns:
        A mask of shape `(n,)`.

    Examples:
        >>> js.posterior.bernoulli_batch(jax.random.key(0), 3, 1.0).tolist()
        [True, True, True]
    """
    n = check_count("n", n)
    if n > MAX_EXAMPLES:
        raise ValueError(f"n = {n:,} is past the limit of {MAX_EXAMPLES:,} examples.")
    return _bernoulli_batch(check_key(key), n, check_rho(rho))
