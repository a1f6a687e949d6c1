"""Predictions of real values, with or without Gaussian noise."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtr
lazy from scipy.optimize.elementwise import find_root

from jaxsample._core.checks import check_scalar
from jaxsample.posterior.predictions.blocks import (
    Predict,
    concatenate_summaries,
    generate_prediction_blocks,
    get_chain_and_draw_counts,
)


class Predictive(NamedTuple):
    """A prediction for each input.

    Attributes:
        mean: Over the draws.
        sd: With the noise, if its scale was given.
        lower: The lower end of the central interval.
        upper: Its upper end.
    """

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Uncertainty(NamedTuple):
    """Each prediction's uncertainty, by source.

    Attributes:
        total: The sum of the other two.
        aleatoric: From the noise, which would remain if the parameters were known.
        epistemic: From the disagreement between draws.
    """

    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


class CredibleBall(NamedTuple):
    """A set of functions.

    Attributes:
        center: The posterior mean prediction at each input.
        radius: In squared L² distance, averaged over the inputs.
    """

    center: np.ndarray
    radius: float

    def contains(self, values: Any) -> bool:
        """Whether a function with these values at the inputs lies in the ball."""
        difference = np.reshape(values, self.center.shape) - self.center
        return bool((difference**2).sum() / len(difference) <= self.radius)


def _broadcast_scales(scales: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Their leading axes match, as one scale may serve all inputs or all outputs."""
    padded = scales.reshape(scales.shape + (1,) * (values.ndim - scales.ndim))
    if (
        padded.ndim > values.ndim
        or (np.not_equal(padded.shape, 1) & np.not_equal(padded.shape, values.shape)).any()
    ):
        raise ValueError(
            f"noise_scale has shape {scales.shape[2:]}, but a prediction has {values.shape[2:]}."
        )
    if (scales <= 0).any():
        raise ValueError(
            f"noise_scale must be positive, got {np.nanmin(scales):g}. Is it a logarithm?"
        )
    return np.broadcast_to(padded, values.shape)


def _generate_blocks_with_scales(
    predict: Predict | None, draws: Any, inputs: Any, noise_scale: Any
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Blocks of predictions, each with noise scales of the same shape."""
    functions, fixed_scales, start = {"predict": predict}, None, 0
    if callable(noise_scale):
        functions["noise_scale"] = noise_scale
    elif np.ndim(noise_scale):
        if np.shape(noise_scale)[:2] != get_chain_and_draw_counts(draws):
            raise ValueError(
                "noise_scale must be a number, a function, or an array that starts with the draws' "
                f"shape {get_chain_and_draw_counts(draws)}, got shape {np.shape(noise_scale)}."
            )
        fixed_scales = np.reshape(
            np.asarray(noise_scale), (-1, *(np.shape(noise_scale)[2:] or (1,)))
        )
    elif noise_scale is not None:
        fixed_scales = np.full((1, 1), check_scalar("noise_scale", noise_scale, above=0))
    is_by_input = fixed_scales is not None and fixed_scales.shape[1] > 1
    if fixed_scales is not None and is_by_input:
        count = np.shape(draws)[2] if predict is None else len(jax.tree.leaves(inputs)[0])
        if fixed_scales.shape[1] != count:
            raise ValueError(
                f"noise_scale is for {fixed_scales.shape[1]} inputs, but there are {count}."
            )
    for block in generate_prediction_blocks(functions, draws, inputs):
        values, scales = block["predict"], block.get("noise_scale", fixed_scales)
        if scales is not None and is_by_input:
            scales, start = scales[:, start : start + values.shape[1]], start + values.shape[1]
        yield values, None if scales is None else _broadcast_scales(scales.astype(float), values)


def _decompose_variance(values: np.ndarray, scales: np.ndarray | None) -> Uncertainty:
    epistemic = values.var(0)
    aleatoric = np.zeros_like(epistemic) if scales is None else (scales**2).mean(0)
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def _compute_mixture_quantile(
    values: np.ndarray, scales: np.ndarray, probability: float
) -> np.ndarray:
    """The quantile of an equal mixture of N(value, scale²) over the first axis."""
    unit = np.median(scales, 0)
    centers, widths = ((x / unit).reshape(len(values), -1) for x in (values, scales))

    def compute_cdf_error(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
        indices = columns.astype(int)
        return ndtr((x - centers[:, indices]) / widths[:, indices]).mean(0) - probability

    bracket = (centers - 9 * widths).min(0), (centers + 9 * widths).max(0)
    root = find_root(
        compute_cdf_error, bracket, args=(np.arange(unit.size),), tolerances={"xatol": 1e-5}
    )
    return root.x.reshape(unit.shape) * unit


def predictive(
    predict: Predict | None,
    draws: Any,
    inputs: Any = None,
    *,
    level: float = 0.95,
    noise_scale: Any = None,
) -> Predictive:
    """Mean, standard deviation and central `level` interval of `predict(params, one_input)`.

    With `noise_scale` they describe a new observation, which adds Gaussian noise of that size.

    Args:
        predict: Gives an array for one input. With None, `draws` are the predictions that
            `transform` kept, of shape `(chains, draws, inputs, ...)`.
        draws: A pytree with leaves of shape `(chains, draws, ...)`.
        inputs: A pytree with one row for each input.
        level: The probability inside the interval.
        noise_scale: A number; a function `(params, one_input)`, for a scale that the model
            predicts; or an array of shape `(chains, draws)` or `(chains, draws, inputs, ...)`.

    Returns:
        `mean`, `sd`, `lower` and `upper`, each of shape `(inputs, ...)`.

    Examples:
        >>> draws, inputs = np.ones((4, 10)), np.zeros(1)
        >>> js.posterior.predictive(lambda w, x: w * x, draws, inputs, noise_scale=1).upper.round(2)
        array([1.96])
    """
    level = check_scalar("level", level, above=0, at_most=1)
    tails = [(1 - level) / 2, (1 + level) / 2]

    def summarize_block(values: np.ndarray, scales: np.ndarray | None) -> Predictive:
        if scales is None:
            ends = list(np.quantile(values, tails, axis=0))
        else:
            ends = [_compute_mixture_quantile(values, scales, tail) for tail in tails]
        return Predictive(values.mean(0), np.sqrt(_decompose_variance(values, scales).total), *ends)

    return concatenate_summaries(
        summarize_block(*block)
        for block in _generate_blocks_with_scales(predict, draws, inputs, noise_scale)
    )


def uncertainty(
    predict: Predict | None, draws: Any, inputs: Any = None, *, noise_scale: Any
) -> Uncertainty:
    """Split the variance of a new observation into the noise's part and the posterior's.

    Args:
        predict, draws, inputs, noise_scale: As in `predictive`.

    Returns:
        The variances `total`, `aleatoric` and `epistemic`, each of shape `(inputs, ...)`.

    Examples:
        >>> draws = np.array([[-1.0, 1.0]])
        >>> js.posterior.uncertainty(lambda w, x: w * x, draws, np.ones(1), noise_scale=2)
        Uncertainty(total=array([5.]), aleatoric=array([4.]), epistemic=array([1.]))
    """
    return concatenate_summaries(
        _decompose_variance(*block)
        for block in _generate_blocks_with_scales(predict, draws, inputs, noise_scale)
    )


def credible_ball(
    predict: Predict | None, draws: Any, inputs: Any = None, *, level: float = 0.995
) -> CredibleBall:
    """The smallest L² ball around the mean prediction that holds a share `level` of the draws.

    Args:
        predict, draws, inputs: As in `predictive`.
        level: The share of the draws inside.

    Returns:
        The `center`, of shape `(inputs, ...)`, and the `radius` as a mean squared distance.

    Examples:
        >>> draws = np.array([[-2.0, 2.0]])
        >>> js.posterior.credible_ball(lambda w, x: w * x, draws, np.ones(3)).radius
        4.0
    """
    level = check_scalar("level", level, above=0, at_most=1)
    centers, squares = [], np.zeros(())
    for values, _ in _generate_blocks_with_scales(predict, draws, inputs, None):
        centers.append(values.mean(0))
        squares = squares + ((values - centers[-1]) ** 2).reshape(len(values), -1).sum(1)
    center = np.concatenate(centers)
    return CredibleBall(
        center, float(np.quantile(squares, level, method="inverted_cdf")) / len(center)
    )
