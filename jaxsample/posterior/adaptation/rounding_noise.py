"""Measure the rounding noise of the energy.

Over a short segment, the trapezoidal rule predicts the energy difference from the gradients. Its
error decreases with the cube of the length. Rounding noise, in the losses, their sum or the
parameters, decreases at most linearly.
"""

import numpy as np

from jaxsample._core.dispatch import get_namespace
from jaxsample.posterior.adaptation.state import AdaptationState, ChainRunner
from jaxsample.posterior.adaptation.window import evaluate_energy

MAX_ROUNDING_NOISE = 0.1  # in nats; this much visibly biases or slows a sampler
UNUSABLE_ROUNDING_NOISE = 3 * MAX_ROUNDING_NOISE  # no further tuning makes the draws reliable
_NUM_SEGMENTS = 12
_LENGTHS = np.array([0, 0.125, 0.5])  # in whitened coordinates


def measure_rounding_noise(runner: ChainRunner, state: AdaptationState) -> AdaptationState:
    """Set `rounding_noise`. A true discontinuity looks the same, so float64 is not examined."""
    xp, (num_chains, size) = get_namespace(state.positions), state.positions.shape
    if all(dtype.itemsize > 4 for dtype in runner.config.layout.dtypes):
        return state
    chains = np.arange(_NUM_SEGMENTS) % num_chains
    directions = runner.sample_uniform(state, (_NUM_SEGMENTS, size)) * (3 / size) ** 0.5
    mass_matrix = state.mass_matrix._replace(scales=state.mass_matrix.scales[chains])
    if runner.config.adapts_each_chain:
        directions = 0.1 * mass_matrix.scales * directions
    else:
        shared = [None if part is None else part[0] for part in mass_matrix[1:]]
        directions = type(mass_matrix)(mass_matrix.scales, *shared).apply(directions)
    # The segments of one chain start at different points, whose rounding errors differ.
    starts = (
        state.positions[chains] + 0.5 * directions[np.roll(np.arange(_NUM_SEGMENTS), num_chains)]
    )
    offsets = _LENGTHS[:, None, None] * directions
    energies, gradients = evaluate_energy(runner, state, (starts + offsets).reshape(-1, size))
    energies, gradients = energies.reshape(offsets.shape[:2]), gradients.reshape(offsets.shape)
    predicted = ((gradients[1:] + gradients[0]) * offsets[1:]).sum(2) / 2
    differences = energies[1:] - energies[0]
    errors = xp.nan_to_num(abs(differences - predicted), posinf=0)
    # The median ignores kinks and bounds. An energy that changes in steps shows only at those.
    short, long = xp.median(errors, axis=1)
    is_quantized = ((differences[0] == 0) & (predicted[0] != 0)).mean() > 0.5
    of_energy = xp.where(is_quantized, errors[1].max(), xp.where(short > long / 10, long, 0))
    # Rounding a parameter moves it by a uniform error, which may span the posterior.
    spacings = np.finfo(np.float32).eps * abs(state.positions) / state.mass_matrix.scales / 2
    of_parameters = xp.median(xp.sqrt((spacings**2).sum(1) / 12))
    return state._replace(rounding_noise=xp.maximum(of_energy, of_parameters))
