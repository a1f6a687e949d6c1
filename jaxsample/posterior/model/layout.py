"""Parameters as one flat vector, which keeps programs small and warmup's algebra simple."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample.posterior.model.model import Model, Params


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @staticmethod
    def of(params: Params) -> Layout:
        """Half precision cannot hold a posterior, so such leaves are sampled in float32."""
        leaves, structure = jax.tree.flatten(params)
        dtypes = (np.dtype(leaf.dtype if leaf.dtype.itemsize > 2 else "f4") for leaf in leaves)
        return Layout(structure, tuple(leaf.shape for leaf in leaves), tuple(dtypes))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.dtypes)

    def pieces(self, flat: Any) -> list[Any]:
        """A NumPy or JAX array, cut to the shapes of the leaves. Leading axes are kept."""
        ends = itertools.accumulate(map(math.prod, self.shapes))
        return [
            flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
            for shape, end in zip(self.shapes, ends, strict=True)
        ]

    def tree(self, flat: Any) -> Params:
        """From a flat array, or from its `pieces`."""
        pieces = flat if isinstance(flat, list) else self.pieces(flat)
        return self.structure.unflatten(
            piece.astype(dtype) for piece, dtype in zip(pieces, self.dtypes, strict=True)
        )

    def flat(self, params: Params, library: Any = np) -> Any:
        """The inverse of `tree`."""
        parts = []
        for leaf, shape in zip(self.structure.flatten_up_to(params), self.shapes, strict=True):
            lead = np.shape(leaf)[: np.ndim(leaf) - len(shape)]
            parts.append(library.asarray(leaf, self.dtype).reshape(*lead, math.prod(shape)))
        return library.concatenate(parts, axis=-1)


def join_pieces(pieces: list[Array]) -> Array:
    return jnp.concatenate([piece.ravel() for piece in pieces])


def call_with_flat(layout: Layout, function: Any, flat: Any, *example: Any) -> Any:
    return function(layout.tree(flat), *example)


def flatten_model(model: Model, layout: Layout) -> Model:
    """The same model, as functions of a flat vector."""
    prior = model.log_prior and Partial(call_with_flat, layout, model.log_prior)
    return model._replace(loss_fn=Partial(call_with_flat, layout, model.loss_fn), log_prior=prior)
