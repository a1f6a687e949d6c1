"""Bridges to NumPyro. They need the extra `numpyro`."""

from jaxsample.interop.numpyro.distributions import RiemannianGaussian, WrappedGaussian
from jaxsample.interop.numpyro.result import ModelResult
from jaxsample.interop.numpyro.sampling import sample_model

__all__ = ["ModelResult", "RiemannianGaussian", "WrappedGaussian", "sample_model"]
