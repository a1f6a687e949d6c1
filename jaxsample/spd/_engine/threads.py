"""Run independent parts of a concrete call on host threads, each in a single-threaded executable.

Left to itself, XLA on a CPU splits every kernel across the cores. With cache-sized kernels, that
costs a synchronization and a transfer between the cores' caches for each one.
"""

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxsample.spd._engine.compile_policy import count_threads
from jaxsample.spd._engine.dispatch import preserve_precision

# Disabling Eigen's threads too would replace the library's matrix products by far slower loops.
_SINGLE_THREADED = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_XLA_ALIGNMENT = 64  # bytes; `device_put` copies a host buffer that is less aligned


@cache
def _get_thread_pool(process_id: int) -> tuple[ThreadPoolExecutor, threading.Lock]:
    """One pool for each process, because a fork keeps no threads. The lock guards BLAS's limit."""
    return ThreadPoolExecutor(count_threads(), "jaxsample"), threading.Lock()


_get_blas_controller = cache(ThreadpoolController)
_jit_lock = threading.Lock()


def map_on_threads[Result](function: Callable[..., Result], items: Iterable[Any]) -> list[Result]:
    """The threads are outside the caller's trace and mesh."""
    return list(_get_thread_pool(os.getpid())[0].map(function, items))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """BLAS threads inside the pool's threads would oversubscribe the cores."""
    with _get_thread_pool(os.getpid())[1], _get_blas_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _jit_single_threaded(function: Callable[..., Any], *static_names: str) -> Callable[..., Any]:
    return jax.jit(function, static_argnames=static_names, compiler_options=_SINGLE_THREADED)


def run_single_threaded[Result](
    function: Callable[..., Result], *arrays: object, **static: Hashable
) -> Result:
    """Call the compiled `function` in the precision of `arrays`, and return NumPy arrays."""
    with _jit_lock:  # threads that missed the cache together would each compile
        jitted = _jit_single_threaded(function, *static)
    with preserve_precision(arrays):
        return jax.tree.map(np.asarray, jitted(*arrays, **static))


def fill_on_threads(
    compute_rows: Callable[[int], np.ndarray], chunk_size: int, shape: tuple[int, ...], dtype: Any
) -> np.ndarray:
    """Assemble an array from `compute_rows(start)`, which returns `chunk_size` rows."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _XLA_ALIGNMENT, np.uint8)
    out = np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _XLA_ALIGNMENT)

    def fill_chunk(start: int) -> None:
        out[start : start + chunk_size] = compute_rows(start)[: len(out) - start]

    map_on_threads(fill_chunk, range(0, len(out), chunk_size))
    return out
