"""Edits of a model, and assertions about checkpoint directories."""

import jax.numpy as jnp
import pytest

from jaxsample.chains import CheckpointError
from tests.chains import stored


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_penalty(loss, center=0.0):
    """The penalty is 0 within 0.02 of `center`, so the initial position cannot reveal it."""

    def edited_loss(params, example):
        values = params["w"] if isinstance(params, dict) else params
        return loss(params, example) + 0.1 * jnp.sum(jnp.maximum(abs(values - center) - 0.02, 0))

    return edited_loss


def truncate_prior(upper_bound):
    return lambda w: stored.weak_prior(w) + jnp.where(jnp.all(w < upper_bound), 0, -jnp.inf)


def assert_rejected(call, directory, edits, cause="model"):
    files = read_files(directory)
    for edit in edits:
        with pytest.raises(CheckpointError, match=f"another run.*{cause}"):
            call(directory, **edit)
    assert read_files(directory) == files
