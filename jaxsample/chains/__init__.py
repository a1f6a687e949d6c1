"""Run chains of any sampler: on many devices, with progress and checkpoints."""

from jaxsample.chains.checkpoint import CheckpointError, load
from jaxsample.chains.diagnostics import diagnose
from jaxsample.chains.result import RunResult, SamplingWarning
from jaxsample.chains.runner import run, run_pure

__all__ = ["CheckpointError", "RunResult", "SamplingWarning", "diagnose", "load", "run", "run_pure"]
