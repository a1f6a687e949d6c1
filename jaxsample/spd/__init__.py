"""Gaussian distributions on symmetric and Hermitian positive-definite matrices.

`shape` and the leading axes of all arguments broadcast together. Matrices have up to
`MAX_DIMENSION` rows.
"""

from jaxsample.spd._inputs import MAX_DIMENSION
from jaxsample.spd._linalg.covariance import LowRank
from jaxsample.spd._spectrum.plan import SamplingPlan
from jaxsample.spd._spectrum.slice import SliceInfo
from jaxsample.spd.fitting import fit, fit_wrapped
from jaxsample.spd.gaussian import (
    Factored,
    log_normalizer,
    log_prob,
    sample_factored,
    sample_gaussian,
)
from jaxsample.spd.geometry import distance, exp_map, log_map
from jaxsample.spd.mixture import Mixture, MixtureInfo, fit_mixture
from jaxsample.spd.spectra import rejection_r2, sample_r, sampling_plan, slice_r
from jaxsample.spd.wrapped import sample_wrapped, wrapped_log_prob

__all__ = [
    "MAX_DIMENSION",
    "Factored",
    "LowRank",
    "Mixture",
    "MixtureInfo",
    "SamplingPlan",
    "SliceInfo",
    "distance",
    "exp_map",
    "fit",
    "fit_mixture",
    "fit_wrapped",
    "log_map",
    "log_normalizer",
    "log_prob",
    "rejection_r2",
    "sample_factored",
    "sample_gaussian",
    "sample_r",
    "sample_wrapped",
    "sampling_plan",
    "slice_r",
    "wrapped_log_prob",
]
