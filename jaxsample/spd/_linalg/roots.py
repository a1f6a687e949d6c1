"""The symmetric square root, whose derivatives exist at repeated eigenvalues."""

import jax
import numpy as np
from jax import Array, lax

from jaxsample.spd._engine.arrays import Tensor, get_namespace, is_numpy, map_lapack
from jaxsample.spd._linalg.cholesky import Factors
from jaxsample.spd._linalg.products import adjoint, matmul, squared_modulus

_MAX_ASYMMETRY = 1e-3


def svd(a: Tensor, **options: bool) -> Tensor:
    """Of a stack. LAPACK may not return from a matrix that is not finite."""
    xp = get_namespace(a)
    finite = xp.where(xp.isfinite(a), a, 0)
    return map_lapack(lambda a: xp.linalg.svd(a, **options), finite)


def _decompose_polar(factor: Tensor) -> tuple[Tensor, ...]:
    """Q of L = M^½ Q, and the eigenvectors and eigenvalues of M^½."""
    left, values, right = svd(factor)
    return matmul(left, right), left, values


_decompose_polar_with_jvp = jax.custom_jvp(_decompose_polar)


@_decompose_polar_with_jvp.defjvp
def _compute_polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Tensor, Tensor]:
    """dQ = Ω Q, where M^½ Ω + Ω M^½ = dL Qᴴ − Q dLᴴ. Only the solver reads the eigenvectors."""
    rotation, vectors, values = out = _decompose_polar_with_jvp(*primals)
    root, change = (matmul(x[0], adjoint(rotation)) for x in (primals, tangents))
    sums = (values[:, :, None] + values[:, None]).astype(root.dtype)

    def solve(_: object, b: Array) -> Array:
        rotated = matmul(matmul(adjoint(vectors), b), vectors) / sums
        return matmul(matmul(vectors, rotated), adjoint(vectors))

    turn = lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root),
        change - adjoint(change),
        solve,
        lambda _, b: solve(_, b.conj()).conj(),
    )
    return out, (matmul(turn, rotation), *jax.tree.map(jax.numpy.zeros_like, (vectors, values)))


def symmetrize_factors(factors: Factors) -> Factors:
    """M^½ and M^-½, from a factor, whose condition number is only the root of M's."""
    xp, factor = get_namespace(factors.factor), factors.factor
    rotation = (_decompose_polar if is_numpy(factor) else _decompose_polar_with_jvp)(factor)[0]
    root = matmul(factor, adjoint(rotation))
    # Channel scales that differ by more than 1 / eps may give the wrong rotation.
    sizes = _MAX_ASYMMETRY**2 * squared_modulus(factor).sum(-1)
    is_accurate = squared_modulus(root - adjoint(root)) <= sizes[:, :, None] + sizes[:, None]
    keep = xp.where(is_accurate.all((1, 2), keepdims=True), 1, np.nan).astype(factor.dtype)
    return Factors(root * keep, matmul(rotation, factors.inverse) * keep, factors.condition)
