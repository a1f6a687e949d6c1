"""Labeled data sets and outliers, for classification, transfer learning and artifact detection."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxsample import spd
from jaxsample._core.checks import check_count, check_scalar
from jaxsample.interop._numpy_draws import Generator, Seed, make_generator
from jaxsample.interop.pyriemann.matrices import make_matrices, sample_entries
from jaxsample.interop.pyriemann.sampling import check_matrix_count, check_mean, sample_gaussian
from jaxsample.spd._engine.compile_policy import override_compilation
from jaxsample.spd._inputs import Numbers, as_matrices, check_dimension
from jaxsample.spd._linalg.products import adjoint, compose_from_eigenpairs, hermitian_part


def _apply_to_eigenvalues(function: Callable[..., np.ndarray], x: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(x)
    return compose_from_eigenpairs(vectors, function(values))


def _raise_to_power(x: np.ndarray, exponent: float) -> np.ndarray:
    return _apply_to_eigenvalues(lambda values: values**exponent, x)


def _apply_congruence(transform: np.ndarray, x: np.ndarray) -> np.ndarray:
    return hermitian_part(transform @ x @ adjoint(transform))


@override_compilation(False)
def _compute_karcher_mean(x: np.ndarray) -> np.ndarray:
    return np.asarray(spd.fit(x)[0])


def _center_at_identity(x: np.ndarray) -> np.ndarray:
    return _apply_congruence(_raise_to_power(_compute_karcher_mean(x), -0.5), x)


def _sample_at_distance(rng: Generator, n: int, kind: str, distance: float) -> np.ndarray:
    """A matrix at `distance` from the identity, in a random direction."""
    direction = hermitian_part(sample_entries(rng, (n, n), is_complex=kind == "hpd"))
    return _apply_to_eigenvalues(np.exp, direction * (distance / np.linalg.norm(direction)))


def _sample_centers(
    rng: Generator, class_count: int, n_dim: int, kind: str, class_sep: float
) -> np.ndarray:
    if kind not in ("spd", "hpd"):
        raise ValueError(f'kind must be "spd" or "hpd", got {kind!r}.')
    n, distance = check_dimension(n_dim), check_scalar("class_sep", class_sep)
    others = [_sample_at_distance(rng, n, kind, distance) for _ in range(class_count - 1)]
    return np.stack([np.eye(n), *others])


def make_classification(
    n_matrices: int = 100,
    n_dim: int = 2,
    class_sep: float = 1.0,
    class_disp: float = 1.0,
    return_centers: bool = False,
    center_dataset: bool = False,
    random_state: Seed = None,
    centers: Numbers = None,
    *,
    n_classes: int = 2,
    kind: str = "spd",
    n_jobs: int = 1,
    sampling_method: str = "auto",
) -> tuple[np.ndarray, ...]:
    """Draw shuffled classes from Riemannian Gaussians.

    Args:
        n_matrices: The number of matrices in each class.
        n_dim: n.
        class_sep: The distance from the first class's center to each other's.
        class_disp: The spread of each class.
        return_centers: Whether to return the Karcher means of the returned classes.
        center_dataset: Whether to move the set's mean to the identity, and not to a random matrix.
        random_state: A seed or a NumPy generator, or None for NumPy's global state.
        centers: Of shape `(n_classes, n, n)`, instead of `n_dim`, `class_sep` and `n_classes`.
        n_classes: The number of classes.
        kind: "spd" or "hpd".
        n_jobs: Ignored.
        sampling_method: "auto", "rejection" or "slice".

    Returns:
        X of shape `(n_classes * n_matrices, n, n)`, labels from 0, and the centers if requested.

    Examples:
        >>> from jaxsample.interop.pyriemann import make_classification
        >>> x, y = make_classification(10, random_state=0)
        >>> x.shape, int(y.sum())
        ((20, 2, 2), 10)
    """
    count, rng = check_matrix_count(n_matrices, minimum=1), make_generator(random_state)
    if centers is None:
        centers = _sample_centers(
            rng, check_count("n_classes", n_classes, 2), n_dim, kind, class_sep
        )
    centers = np.asarray(as_matrices("centers", centers)) + (0j if kind == "hpd" else 0)
    if centers.ndim != 3:
        raise ValueError(f"centers must have shape (n_classes, n_dim, n_dim), got {centers.shape}.")
    n = centers.shape[-1]
    classes = [sample_gaussian(count, c, class_disp, rng, n_jobs, sampling_method) for c in centers]
    x = _center_at_identity(np.concatenate(classes))
    if not center_dataset:
        x = _apply_congruence(
            _raise_to_power(np.asarray(make_matrices(1, n, kind, rng))[0], 0.5), x
        )
    order = rng.permutation(len(x))
    x, y = x[order], order // count
    if return_centers:
        return x, y, np.stack([_compute_karcher_mean(x[y == k]) for k in range(len(centers))])
    return x, y


def make_gaussian_blobs(
    n_matrices: int = 100,
    n_dim: int = 2,
    class_sep: float = 1.0,
    class_disp: float = 1.0,
    return_centers: bool = False,
    center_dataset: bool = False,
    random_state: Seed = None,
    centers: Numbers = None,
    *,
    n_jobs: int = 1,
    sampling_method: str = "auto",
) -> tuple[np.ndarray, ...]:
    """Draw two shuffled classes from Riemannian Gaussians.

    Args:
        n_matrices: The number of matrices in each class.
        n_dim: n.
        class_sep: The distance between the centers.
        class_disp: The spread of each class.
        return_centers: Whether to return the Karcher means of the two returned classes.
        center_dataset: Whether to move the set's mean to the identity, and not to a random matrix.
        random_state: A seed or a NumPy generator, or None for NumPy's global state.
        centers: Of shape `(2, n, n)`, instead of `n_dim` and `class_sep`.
        n_jobs: Ignored.
        sampling_method: "auto", "rejection" or "slice".

    Returns:
        X of shape `(2 * n_matrices, n, n)`, labels 0 and 1, and the centers if requested.

    Examples:
        >>> from jaxsample.interop.pyriemann import make_gaussian_blobs
        >>> x, y = make_gaussian_blobs(10, random_state=0)
        >>> x.shape, int(y.sum())
        ((20, 2, 2), 10)
    """
    options = class_sep, class_disp, return_centers, center_dataset, random_state, centers
    return make_classification(
        n_matrices, n_dim, *options, n_jobs=n_jobs, sampling_method=sampling_method
    )


def make_outliers(
    n_matrices: int,
    mean: Numbers,
    sigma: float,
    outlier_coeff: float = 10,
    random_state: Seed = None,
) -> np.ndarray:
    """Generate matrices at the squared distance `outlier_coeff * sigma * n` from `mean`.

    Args:
        n_matrices: The number of matrices.
        mean: Of shape `(n, n)`, real or complex.
        sigma: The spread of the inliers.
        outlier_coeff: The factor of `sigma * n` in the squared distance.
        random_state: A seed or a NumPy generator, or None for NumPy's global state.

    Returns:
        An array of shape `(n_matrices, n, n)`, in independent random directions.

    Examples:
        >>> from jaxsample.interop.pyriemann import make_outliers
        >>> x = make_outliers(2, np.eye(2), 0.2, random_state=0)
        >>> js.spd.distance(x, np.eye(2)).round(6).tolist()
        [2.0, 2.0]
    """
    mean = check_mean(mean)
    n, kind = len(mean), "hpd" if np.iscomplexobj(mean) else "spd"
    scale = check_scalar("outlier_coeff", outlier_coeff, above=0) * check_scalar(
        "sigma", sigma, above=0
    )
    _, values, vectors = make_matrices(n_matrices, n, kind, random_state, return_params=True)
    logs = np.log(values) * np.sqrt(scale * n / (np.log(values) ** 2).sum(1, keepdims=True))
    return _apply_congruence(
        _raise_to_power(mean, 0.5), compose_from_eigenpairs(vectors, np.exp(logs))
    )


def _broadcast_to_targets(name: str, value: Numbers, target_count: int) -> list[float]:
    if np.shape(value) not in ((), (1,), (target_count,)):
        raise ValueError(
            f"{name} must be a scalar or have {target_count} values, one for each target domain, "
            f"got {value!r}."
        )
    return [check_scalar(name, item) for item in np.broadcast_to(value, target_count)]


def make_classification_transfer(
    n_matrices: int,
    class_sep: float = 3.0,
    class_disp: float = 1.0,
    domain_sep: Numbers = 5.0,
    theta: Numbers = 0.0,
    stretch: Numbers = 1.0,
    random_state: Seed = None,
    class_names: Sequence[object] = [1, 2],
    domain_names: Sequence[object] = ["source_domain", "target_domain"],
    n_dim: int = 2,
    kind: str = "spd",
) -> tuple[np.ndarray, np.ndarray]:
    """Draw classes of matrices in a source domain, and again in each target domain.

    The source's mean is the identity. A target is centered, then stretched, rotated and translated.
    `domain_sep`, `theta` and `stretch` are scalars, or have one value for each target.

    Args:
        n_matrices: The number of matrices in each class of each domain.
        class_sep: The distance from the first class's center to each other's.
        class_disp: The spread of each class, before stretching.
        domain_sep: The distance by which a target is translated.
        theta: The angle by which a target is rotated, in the plane of the first two axes.
        stretch: The power to which a target's matrices are raised.
        random_state: A seed or a NumPy generator, or None for NumPy's global state.
        class_names: The names of at least two classes.
        domain_names: The source's name, then at least one target's.
        n_dim: n, at least 2.
        kind: "spd" or "hpd".

    Returns:
        X, in the order of domain and class, and labels of the form "domain/class", which
        pyRiemann's `decode_domains` reads.

    Examples:
        >>> from jaxsample.interop.pyriemann import make_classification_transfer
        >>> x, y = make_classification_transfer(5, random_state=0)
        >>> x.shape, str(y[-1])
        ((20, 2, 2), 'target_domain/2')
    """
    count, rng = check_matrix_count(n_matrices, minimum=1), make_generator(random_state)
    for name, names in (("class_names", class_names), ("domain_names", domain_names)):
        if len(names) < 2:
            raise ValueError(f"{name} must contain at least 2 elements, got {names!r}.")
    shifts = {"domain_sep": domain_sep, "theta": theta, "stretch": stretch}
    targets = [_broadcast_to_targets(*item, len(domain_names) - 1) for item in shifts.items()]
    n = check_count("n_dim", n_dim, minimum=2)
    centers = _sample_centers(rng, len(class_names), n, kind, class_sep)
    domains = [
        _center_at_identity(
            np.concatenate([sample_gaussian(count, c, class_disp, rng) for c in centers])
        )
        for _ in domain_names
    ]
    for index, (distance, angle, exponent) in enumerate(zip(*targets, strict=True), 1):
        rotation = np.eye(n)
        rotation[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        transform = _sample_at_distance(rng, n, kind, distance / 2) @ rotation
        domains[index] = _apply_congruence(transform, _raise_to_power(domains[index], exponent))
    labels = [f"{domain}/{name}" for domain in domain_names for name in class_names]
    return np.concatenate(domains), np.repeat(labels, count)
