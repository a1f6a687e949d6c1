"""The effect handlers under which a model runs."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from jaxsample._core.checks import is_traced
from jaxsample.interop.numpyro.arguments import ModelCall

type Site = dict[str, Any]

_is_tracing_model = jax.make_user_context(False)  # part of the key of jit's cache of traces


class UnsupportedModelError(ValueError):
    """The model ran, but its posterior cannot be sampled as it is written."""


def isolate_traces() -> AbstractContextManager:
    """A jitted function runs its sites only while it is traced, so a cached trace hides them.

    Inside this context, jit reuses only traces that a `_TransformationGuard` has let pass.
    """
    return _is_tracing_model(True)


def wrap_bodies(msg: Site, wrap: Callable[[Callable], Callable]) -> None:
    """A scan or cond hides its sites from outer handlers, so a handler has to wrap its bodies."""
    if msg["type"] == "control_flow":
        bodies = (0,) if msg["fn"] is scan_wrapper else (1, 2)
        msg["args"] = tuple(wrap(x) if i in bodies else x for i, x in enumerate(msg["args"]))


class _TransformationGuard(Messenger):
    """Rejects the sites that a function runs inside a JAX transformation of its own."""

    def __enter__(self) -> None:
        self._trace_state = get_opaque_trace_state()
        super().__enter__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] not in ("sample", "deterministic", "param", "control_flow"):
            return
        if get_opaque_trace_state() != self._trace_state:
            site = f"Site {msg['name']!r}" if "name" in msg else "A scan or cond"
            raise UnsupportedModelError(
                f"{site} is inside jax.jit, vmap, checkpoint or a lax loop, where NumPyro's "
                "handlers cannot follow. Remove jit from that function, since the whole model is "
                "compiled anyway. For the others, use numpyro.plate or NumPyro's scan."
            )
        wrap_bodies(msg, _TransformationGuard)


def _find_blocked_message() -> Site | None:
    """`handlers.block` asks for a key to draw what it hides, and passes on no name."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is handlers.block.process_message.__code__:
            return frame.f_locals["msg"]
    return None


class ModelContext(Messenger):
    """Gives every plate all its rows, supplies keys, and records what would not be sampled.

    Args:
        call: The model to run.
        create_noise_key: For `numpyro.prng_key()`. With None, a `seed` handler supplies the keys.
        single_row_plate: The name of a plate that is to hold one row.

    Attributes:
        noise_keys: Each key that the model took, by a description of what took it.
        frozen_params: Each array of a `numpyro.param` that is not meant to be fixed, by name.
    """

    def __init__(
        self,
        call: ModelCall,
        create_noise_key: Callable[[], Array] | None,
        single_row_plate: str | None = None,
    ) -> None:
        super().__init__(_TransformationGuard(call.model))
        self._fixed_params, self._single_row_plate = call.fixed_params, single_row_plate
        self._create_noise_key = create_noise_key
        self._is_initializing, self._initializer_count, self._loop_depth = False, 0, 0
        self._substituted_params: set[str] = set()
        self.noise_keys: dict[str, Array] = {}
        self.frozen_params: dict[str, Any] = {}

    def process_message(self, msg: Site) -> None:
        kind = msg["type"]
        if kind == "plate":
            size = msg["args"][0]
            row_count = 1 if msg["name"] == self._single_row_plate else size
            msg.update(args=(size, None), value=jnp.arange(row_count))
        elif kind == "mutable":
            raise UnsupportedModelError(
                f"Site {msg['name']!r} is mutable, so the model has no fixed density."
            )
        elif kind == "control_flow":
            self._loop_depth += 1
        elif kind == "param":
            self._is_initializing = True
            if msg["value"] is not None and not msg.get("_control_flow_done"):
                self._substituted_params.add(msg["name"])
        elif kind == "prng_key" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            msg["value"] = self._supply_key()

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            self._loop_depth -= 1
        elif msg["type"] == "param":
            # A module first asks for its weights without a value, and then initializes them.
            self._is_initializing = msg["value"] is None
            self._record_param(msg)

    def _record_param(self, msg: Site) -> None:
        name, fixed = msg["name"], self._fixed_params
        if fixed is True or name in (fixed or ()) or name in self._substituted_params:
            return
        # As a tracer, each array has a variable whose uses can be followed.
        if not is_traced(msg["value"]):
            msg["value"] = jax.lax.optimization_barrier(msg["value"])
        for path, leaf in jax.tree.leaves_with_path(msg["value"]):
            label = " ".join([repr(name), jax.tree_util.keystr(path, simple=True, separator=".")])
            self.frozen_params[label.strip()] = 0.0 if msg.get("_control_flow_done") else leaf

    def _supply_key(self) -> Array | None:
        blocked = _find_blocked_message()
        if self._is_initializing or (blocked and blocked["type"] == "control_flow"):
            self._initializer_count += 1
            keys = [jax.random.key(0)]  # the sequence of handlers.seed(model, 0)
            for _ in range(self._initializer_count):
                keys = list(jax.random.split(keys[0]))
            return keys[1]
        if self._create_noise_key is None:
            return None
        user = "numpyro.prng_key()"
        if blocked:
            user = f"site {blocked['name']!r}, which handlers.block or a loop hides,"
        if self._loop_depth:
            raise UnsupportedModelError(
                f"{user} needs random numbers inside scan or cond, where every step would get "
                "the same. Draw them outside, and pass them in."
            )
        key = jax.random.fold_in(self._create_noise_key(), len(self.noise_keys))
        self.noise_keys[f"{len(self.noise_keys)}: {user}"] = key
        return key
