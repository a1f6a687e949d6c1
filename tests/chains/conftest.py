import pytest


@pytest.fixture(autouse=True)
def compile_quickly(unoptimized, monkeypatch):
    """Jobs in other processes must round alike, so they get the same setting."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
