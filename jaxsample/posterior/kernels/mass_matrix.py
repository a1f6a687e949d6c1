"""The mass matrix, stored as a factor A of its inverse, so that θ = Az whitens the posterior."""

from typing import Any, NamedTuple

from jaxsample._core.backend import compute_product
from jaxsample._core.dispatch import call_linalg


def _apply_matrix(matrix: Any, z: Any) -> Any:
    """z · matrixᵀ. For a vector, XLA would compute that transpose in every step."""
    return compute_product(matrix, z) if z.ndim == 1 else compute_product(z, matrix.T)


class MassMatrix(NamedTuple):
    """A = diag(scales) · dense · (I + Vᵀ · diag(gains) · V), where V is `eigenvectors`.

    Any part may be None. Methods take NumPy or JAX arrays with the parameters on the last axis.

    Attributes:
        scales: Shape `(d,)`.
        dense: Shape `(d, d)`.
        eigenvectors: Orthonormal rows, of shape `(rank, d)`.
        gains: Shape `(rank,)`. The eigenvalue of each row is 1 + gain.
    """

    scales: Any = None
    dense: Any = None
    eigenvectors: Any = None
    gains: Any = None

    @property
    def kind(self) -> str:
        if self.dense is not None:
            return "dense"
        return "diagonal" if self.eigenvectors is None else "diagonal plus low rank"

    def _apply_low_rank(self, z: Any, gains: Any) -> Any:
        return z + compute_product(_apply_matrix(self.eigenvectors, z) * gains, self.eigenvectors)

    def apply(self, z: Any) -> Any:
        """Az, a displacement of the parameters."""
        z = z if self.eigenvectors is None else self._apply_low_rank(z, self.gains)
        z = z if self.dense is None else _apply_matrix(self.dense, z)
        return z if self.scales is None else z * self.scales

    def apply_transposed(self, gradient: Any) -> Any:
        """Aᵀg, the gradient with respect to z."""
        g = gradient if self.scales is None else gradient * self.scales
        g = g if self.dense is None else compute_product(g, self.dense)
        return g if self.eigenvectors is None else self._apply_low_rank(g, self.gains)

    def apply_inverse(self, displacement: Any) -> Any:
        """A⁻¹θ."""
        z = displacement if self.scales is None else displacement / self.scales
        z = z if self.dense is None else _apply_matrix(call_linalg("inv", self.dense), z)
        if self.eigenvectors is None:
            return z
        return self._apply_low_rank(z, -self.gains / (1 + self.gains))

    def compute_variances(self) -> Any:
        """The diagonal of AAᵀ, for a mass matrix that is not both dense and low rank."""
        inner: Any = 1.0 if self.dense is None else (self.dense**2).sum(1)
        if self.eigenvectors is not None:
            inner = 1 + (self.gains * (self.gains + 2)) @ self.eigenvectors**2
        return inner * (1 if self.scales is None else self.scales**2)
