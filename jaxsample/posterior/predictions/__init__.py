"""Summaries of predictions over posterior draws, computed a block of inputs at a time."""

from jaxsample.posterior.predictions.classes import Classes, class_probabilities
from jaxsample.posterior.predictions.density import log_predictive_density
from jaxsample.posterior.predictions.regression import (
    CredibleBall,
    Predictive,
    Uncertainty,
    credible_ball,
    predictive,
    uncertainty,
)

__all__ = [
    "Classes",
    "CredibleBall",
    "Predictive",
    "Uncertainty",
    "class_probabilities",
    "credible_ball",
    "log_predictive_density",
    "predictive",
    "uncertainty",
]
