"""Choose the length of a trajectory, and the number of trajectories in a draw."""

from typing import Any, NamedTuple

import numpy as np

from jaxsample._core.dispatch import get_namespace, run_for
from jaxsample.posterior.adaptation.mass_matrix import center_draws, get_first
from jaxsample.posterior.adaptation.state import MANY_CHAINS
from jaxsample.posterior.adaptation.window import Window
from jaxsample.posterior.kernels.mass_matrix import MassMatrix

# Integration times for a standard Gaussian, whose period is 2π. Past π/2, draws are antithetic.
GAUSSIAN_LENGTHS = 0.42 * np.pi, 0.93 * np.pi
_UNEQUAL_LENGTHS = 0.15 * np.pi, 0.75 * np.pi  # a wider range, so that no direction resonates
NOMINAL_DRAWS = 4000  # not `num_draws`, so that a longer run has the same first draws
_MAX_AUTOCORRELATION_COLUMNS, _SELECTED_COLUMNS = 48, 8


class AutocorrelationTimes(NamedTuple):
    """The largest over the parameters, in trajectories."""

    of_values: Any
    of_deviations: Any  # of absolute deviations from the mean


GAUSSIAN_TIMES = AutocorrelationTimes(0.5, 1.0)
MAX_TIMES = AutocorrelationTimes(4.0, 5.0)  # in draws; they leave means and sds well resolved


def _estimate_largest_variance(z: Any) -> Any:
    """By power iteration on half of the rows. The other half measures it without bias."""
    xp, middle = get_namespace(z), len(z) // 2
    halves = z[: 2 * middle].reshape(2, middle, -1)

    def iterate(_: Any, vectors: Any) -> Any:
        products = halves.mT @ (halves @ vectors)
        return products / (xp.linalg.norm(products, axis=1, keepdims=True) + 1e-30)

    vectors = run_for(8, iterate, halves.mT @ np.cos(np.arange(middle)[:, None] ** 2.0))
    return ((halves @ vectors[::-1]) ** 2).sum()


def estimate_lengths(mass_matrix: MassMatrix, window: Window) -> tuple[Any, Any]:
    """The range of integration times, from the largest standard deviation after whitening."""
    x, _, count = center_draws(window)
    xp, z = get_namespace(x), get_first(mass_matrix).apply_inverse(x)
    variances = (z * z).sum(0) / count
    largest = xp.maximum(_estimate_largest_variance(z) / count, variances.mean())
    width, typical = (xp.sqrt(xp.maximum(y, 1)) for y in (largest, xp.median(variances)))
    is_isotropic = width < 1.6 * typical
    width = xp.where(is_isotropic, xp.maximum(1, width / 1.1), width)  # the excess may be noise
    lengths = width * xp.where(is_isotropic, np.array(GAUSSIAN_LENGTHS), np.array(_UNEQUAL_LENGTHS))
    return lengths[0], lengths[1]


def _estimate_times(values: Any, count: Any) -> Any:
    """Of the most correlated columns of centered, masked `values`, by Geyer's monotone sequence."""
    xp, (num_chains, length, width) = get_namespace(values), values.shape
    if width > _MAX_AUTOCORRELATION_COLUMNS:
        # The other chains select each chain's columns. The largest of thousands would be noise.
        values = values / (xp.sqrt((values * values).sum((0, 1))) + 1e-30)
        squares, first, second = (
            (values[:, x:] * values[:, : length - x]).sum(1) for x in range(3)
        )
        others = [x.sum(0) - x * (num_chains > 1) for x in (first + second, squares)]
        ranking = xp.argsort(others[0] / (others[1] + 1e-30), axis=1)
        values = xp.take_along_axis(values, ranking[:, None, -_SELECTED_COLUMNS:], axis=2)
    values = values / (xp.sqrt((values * values).sum((0, 1)) / (num_chains * count)) + 1e-30)
    power = (abs(xp.fft.rfft(values, 2 * length, axis=1)) ** 2).mean(0)
    correlations = xp.fft.irfft(power, axis=0)[: length // 2 * 2] / count
    pairs = xp.minimum.accumulate(xp.maximum(correlations[::2] + correlations[1::2], 0))
    return xp.maximum(2 * pairs.sum(0) - 1, 0.2)


def estimate_autocorrelation_times(window: Window) -> AutocorrelationTimes:
    xp, count = get_namespace(window.positions), window.num_draws
    # No run length would mix a parameter that has no gradient and no bound.
    is_constrained = window.gradients.any((0, 1)) | window.stats["num_outside"].any()
    positions = window.positions * is_constrained

    def estimate(values: Any) -> Any:
        times = _estimate_times(window.center(values), count)
        # Centering each chain hides correlations that are as long as the window.
        time = (times / xp.maximum(1 - 2 * times / count, 0.4)).max()
        if len(values) < MANY_CHAINS:
            return window.thin * time
        # Many chains show those too. The cap keeps chains in different modes from running forever.
        pooled = _estimate_times(window.mask(values - window.average(values).mean(0)), count).max()
        return window.thin * xp.minimum(pooled, 4 * time)

    means = window.average(positions)
    centers = means[:, None] if len(means) < MANY_CHAINS else means.mean(0)
    return AutocorrelationTimes(estimate(positions), estimate(abs(positions - centers)))


def choose_num_trajectories(
    times: AutocorrelationTimes, trajectory_cost: Any, draw_cost: Any, fixed_cost: Any
) -> Any:
    """Enough for the limits on autocorrelation, and beyond that the most ESS a second."""
    xp = get_namespace(times, trajectory_cost)
    minimum = xp.maximum(times[0] / MAX_TIMES[0], times[1] / MAX_TIMES[1])
    counts = xp.ceil(xp.maximum(minimum, 1) * np.geomspace(1, 12, 24) - 0.25)
    counts = xp.where(counts == 2, 3, counts)  # a second trajectory would undo an antithetic one
    time = times.of_values * xp.where(times.of_values > 1.2, 1.2, 1)  # short windows underestimate
    correlation = (time - 1) / (time + 1)
    correlations = abs(correlation) ** counts * xp.where(counts % 2 == 1, xp.sign(correlation), 1)
    costs = fixed_cost + NOMINAL_DRAWS * (draw_cost + counts * trajectory_cost)
    return counts[xp.argmax((1 - correlations) / (1 + correlations) / costs)]
