"""pyRiemann's samplers and data sets, with its signatures and conventions.

NumPy goes in, and float64 or complex128 NumPy comes out. pyRiemann itself is not needed.
`n_jobs` is accepted and ignored, because the draws are vectorized.
"""

from jaxsample.interop.pyriemann.datasets import (
    make_classification,
    make_classification_transfer,
    make_gaussian_blobs,
    make_outliers,
)
from jaxsample.interop.pyriemann.matrices import make_matrices
from jaxsample.interop.pyriemann.sampling import sample_gaussian, sample_gaussian_spd

__all__ = [
    "make_classification",
    "make_classification_transfer",
    "make_gaussian_blobs",
    "make_matrices",
    "make_outliers",
    "sample_gaussian",
    "sample_gaussian_spd",
]
