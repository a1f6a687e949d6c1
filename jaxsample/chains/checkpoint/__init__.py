"""Saving a run, and resuming it only with the call that began it."""

from jaxsample.chains.checkpoint.directory import ConstrainedCheckpoint
from jaxsample.chains.checkpoint.formats import Arrays, CheckpointError
from jaxsample.chains.checkpoint.loading import load

__all__ = ["Arrays", "CheckpointError", "ConstrainedCheckpoint", "load"]
