import gc
import itertools
import resource
import warnings
from functools import lru_cache
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

import jaxsample as js
from jaxsample._core import compilation, memory
from jaxsample._core.checks import check_memory
from tests.chains.test_run import Counter
from tests.models import Y, sample_on_one_device
from tests.support import make_key, record_compilations


def test_jit_cache_evicts_executables():
    offsets = itertools.count()

    def count_executables(calls):
        for offset in itertools.islice(offsets, calls):
            js.run(make_key(), Counter(), 0.0, num_draws=2, transform=lambda x, y=offset: x + y)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert count_executables(compilation._MAX_MODELS) >= count_executables(4)


@pytest.mark.slow
def test_memory_is_bounded_over_default_calls_with_new_models(monkeypatch):
    def count_after_call(offset):
        def loss(m, y):
            return (m - y - offset) ** 2 / 2

        sample_on_one_device(
            loss, 0.0, Y, lambda m: -(m**2), num_chains=1, num_warmup=0, num_draws=4
        )
        gc.collect()
        return len(jax.devices()[0].client.live_executables()), len(jax.live_arrays())

    # Each program keeps one model in place of eight, so that three calls show it.
    for program in gc.get_objects():
        if type(program) is compilation.BoundedJit:
            monkeypatch.setattr(program, "_jitted", lru_cache(1)(program._jitted.__wrapped__))
    with warnings.catch_warnings(action="ignore", category=js.chains.SamplingWarning):
        counts = [count_after_call(offset) for offset in (1.0, 2.0, 3.0)]
    assert (np.array(counts[2]) <= counts[1]).all()


def test_cached_model_is_not_recompiled():
    apply = compilation.bounded_jit(lambda function, x: function(x), static_argnames="function")
    with record_compilations() as compilations:
        assert [float(apply(abs, x)) for x in (-1.0, -2.0)] == [1, 2]
    assert len(compilations) == 1


def run_with_gigabytes(gigabytes):
    js.run(make_key(), Counter(), np.zeros(250_000, "float32"), num_draws=int(1000 * gigabytes))


@pytest.mark.parametrize(
    ("line", "directory", "limit", "usage", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/elsewhere",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_memory_check_respects_the_cgroup_limit(
    tmp_path, monkeypatch, line, directory, limit, usage, cache
):
    (tmp_path / "own").write_text(f"2:cpu,cpuacct:/\n{line}\n")
    (tmp_path / directory).mkdir()
    for name, text in {
        limit: "500000000",
        usage: "400000000",
        "memory.stat": f"{cache} 100000000",
    }.items():
        (tmp_path / directory / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(ValueError, match=r"0.3 GB.*0.2 GB is free under the container's.*`thin`"):
        run_with_gigabytes(0.3)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_memory_check_respects_ulimit():
    run_with_gigabytes(0.001)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(ValueError, match="ulimit"):
            run_with_gigabytes(2)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_memory_check_respects_the_device_limit():
    stats = {"bytes_limit": 3e8, "bytes_in_use": 1e8}
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    check_memory("Draws", 3e8, "", [device] * 2)
    with pytest.raises(ValueError, match=r"0.2 GB is free on the devices"):
        check_memory("Draws", 3e8, "", [device])
    with pytest.raises(ValueError, match="GB of memory"):
        js.chains.run_pure(make_key(), Counter(), np.zeros(250_000), num_draws=10**7)
