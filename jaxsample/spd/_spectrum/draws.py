"""Draw spectra for a call of any shape, and transform them block by block."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._core.checks import check_devices, check_shape
from jaxsample._core.loops import map_blocks, materialize_tree
from jaxsample._core.random import convert_key_to_seed, offset_seed, sample_uniform
from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._engine.derivatives import forbid_derivative
from jaxsample.spd._engine.lanes import LanePool, Parameter, draw_lanes
from jaxsample.spd._inputs import broadcast_batch_shapes, check_output_size
from jaxsample.spd._linalg.dense import compute_matrix_block_size
from jaxsample.spd._linalg.products import sum_rows
from jaxsample.spd._spectrum.plan import Routes, select_routes
from jaxsample.spd._spectrum.rejection import draw_spectra

type Shape = int | Sequence[int]
type Devices = Sequence[jax.Device] | None
type Streams = Callable[[int], Array]  # a block's seeds for each stream

# Streams from 0 upward belong to the spectrum's attempts.
ORDER_STREAM, ROTATION_STREAM, PHASE_STREAM = -1, -2, -3

_NO_SIGMA_DERIVATIVE = (
    "Riemannian Gaussian draws have no derivative in sigma, because an acceptance test depends on "
    "it. Draw with jax.lax.stop_gradient(sigma), and add the unbiased score-function term from "
    'jaxsample.spd.log_prob, as under "Derivatives" in docs/matrices.md. Or use '
    "jaxsample.spd.sample_wrapped, which is differentiable in its covariance."
)


class DrawConfig(NamedTuple):
    """The static part of a call."""

    n: int
    beta: int
    routes: Routes
    shape: tuple[int, ...]
    devices: tuple[jax.Device, ...] | None


def make_draw_config(
    n: int,
    beta: int,
    sigma: Tensor,
    shape: Shape,
    method: str,
    devices: Devices,
    draw_bytes: int,
    **batch_shapes: tuple[int, ...],
) -> DrawConfig:
    shape = broadcast_batch_shapes(shape=check_shape(shape), sigma=sigma.shape, **batch_shapes)
    check_output_size(math.prod(shape), draw_bytes)
    return DrawConfig(n, beta, select_routes(n, sigma, beta, method), shape, check_devices(devices))


def forbid_sigma_derivative(sigma: Tensor) -> Tensor:
    return forbid_derivative(sigma, _NO_SIGMA_DERIVATIVE)


def draw_in_blocks[Tree](
    config: DrawConfig,
    finish: Callable[..., Tree],
    key: Array,
    sigma: Array,
    *others: Parameter,
    first_lane: Tensor = 0,
) -> Tree:
    """Call `finish(streams, r, sigma, *others)` on cache-sized blocks of ascending spectra.

    With `first_lane`, these are the later draws of a longer call whose parameters are unbatched.
    """
    static_arguments = config.n, config.beta, config.routes

    def draw_pool(pool: LanePool, sigma: Parameter, *others: Parameter) -> Tree:
        if sigma.values.shape[1] == 1:
            spectra = draw_spectra(pool.size, pool.seeds, sigma.values[:, 0], *static_arguments)
        else:  # each lane is a group of its own, with the stream that it would have had
            lanes = jnp.arange(len(pool.seeds) * pool.size, dtype=jnp.int32)
            spectra = draw_spectra(
                1, pool.derive_seeds(lanes, 0), pool.look_up(sigma, lanes), *static_arguments
            )
        size = compute_matrix_block_size(len(spectra), config.n)

        def draw_block(start: Array) -> Tree:
            lanes = start + jnp.arange(size, dtype=jnp.int32)
            return finish(
                partial(pool.derive_seeds, lanes),
                lax.dynamic_slice_in_dim(spectra, start, size),
                *(pool.look_up(parameter, lanes) for parameter in (sigma, *others)),
            )

        return map_blocks(
            draw_block, len(spectra), size, spectra, [other.values for other in others]
        )

    parameters = Parameter(sigma, sigma.shape), *others
    seed = offset_seed(convert_key_to_seed(key), first_lane)
    return draw_lanes(draw_pool, seed, parameters, config.shape, config.devices)


def shuffle_rows(streams: Streams, r: Array, *_: Array) -> Array:
    """Permute each row by the ranks of uniforms, which vectorizes where sorting does not."""
    n = r.shape[-1]
    u, index = (
        materialize_tree(sample_uniform(streams(ORDER_STREAM), n, r.dtype)),
        np.arange(n)[:, None],
    )
    is_before = jnp.where(index[:, None] < index[None], u[:, None] <= u[None], u[:, None] < u[None])
    ranks = materialize_tree(sum_rows(is_before.astype(jnp.float32)))
    return materialize_tree(jnp.take_along_axis(r, ranks.T.astype(jnp.int32), 1, mode="clip"))
