import gc
import os
import tempfile

# Idle OpenBLAS threads busy-wait, which slows the other workers. Set before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The workers already occupy the cores, so splitting LLVM modules between threads only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import pytest

# Workers and subprocesses inherit one compilation cache, which lasts for the session.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
    jax.config.update("jax_compilation_cache_dir", _cache.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # tracing makes millions of objects, and each full collection scans all


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def mock_accelerator(monkeypatch):
    """Select the matmul precision as on an accelerator."""
    monkeypatch.setattr("jaxsample._core.backend.is_accelerator", lambda: True)


@pytest.fixture
def unoptimized():
    """Halve XLA's compile time, for a test whose programs run briefly."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
