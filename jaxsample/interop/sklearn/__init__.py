"""scikit-learn estimators for stacks of covariances, such as those of pyRiemann's `Covariances`.

`X` has shape `(n_matrices, n, n)`, or `(n_matrices, n_bands, n, n)` for a filter bank. NumPy goes
in, and float64 or complex128 NumPy comes out. Integer weights are equivalent to repeated rows. The
module needs the extra `sklearn`.
"""

from jaxsample._core.extras import import_extra

import_extra("sklearn", "sklearn")

from jaxsample.interop.sklearn.classifier import GaussianClassifier  # noqa: E402
from jaxsample.interop.sklearn.mixture import GaussianMixture  # noqa: E402
from jaxsample.interop.sklearn.outlier_detector import GaussianOutlierDetector  # noqa: E402

__all__ = ["GaussianClassifier", "GaussianMixture", "GaussianOutlierDetector"]
