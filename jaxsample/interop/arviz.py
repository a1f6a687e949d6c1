"""Convert a result for ArviZ. It needs the extra `arviz`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsample._core.extras import import_extra

__all__ = ["to_arviz"]

type Groups = dict[str, dict[str, np.ndarray]]
type PlateAxes = Mapping[str, Mapping[int, tuple[str, int]]]  # variable -> axis -> name and size

_SAMPLE_DIMS = ("chain", "draw")


def _sanitize_name(name: str) -> str:
    """A DataTree reads "/" as a path."""
    name = name.replace("/", ".")
    name = name if name and not name[0].isdigit() else f"theta.{name}".rstrip(".")
    return name + "_" * (name in _SAMPLE_DIMS)


def _name_leaves(tree: Any) -> dict[str, Any]:
    """Name each leaf by its path, such as `layers.0.w`. A bare array is `theta`."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = _sanitize_name(jax.tree_util.keystr(path, simple=True, separator="."))
        while name in leaves:
            name += "_"
        leaves[name] = leaf
    return leaves


def _get_draw_shapes(groups: Groups, group_name: str) -> dict[str, tuple[int, ...]]:
    skipped = 0 if group_name.endswith("_data") else len(_SAMPLE_DIMS)
    return {name: leaf.shape[skipped:] for name, leaf in groups[group_name].items()}


def _name_plate_dims(groups: Groups, plate_axes: PlateAxes) -> dict[str, dict[int, Any]]:
    """A dimension may share its name with no variable, and with no dimension of another size."""
    variables = {name for group in groups.values() for name in group}
    sizes: dict[str, int] = {}

    def name_dim(name: str, size: int) -> tuple[str, int]:
        name = _sanitize_name(name)
        while name in variables or sizes.setdefault(name, size) != size:
            name += "_dim"
        return name, size

    dims = {
        _sanitize_name(variable): {axis: name_dim(*plate) for axis, plate in axes.items()}
        for variable, axes in plate_axes.items()
    }
    for variable, array in groups.get("constant_data", {}).items():
        matches = [(name, size) for name, size in sizes.items() if array.shape[:1] == (size,)]
        dims.setdefault(variable, dict(enumerate(matches)) if len(matches) == 1 else {})
    return dims


def _build_dims(
    shapes: dict[str, tuple[int, ...]], plates: PlateAxes, given: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    def name_axis(variable: str, axis: int, size: int) -> str:
        if axis < len(given.get(variable, ())):
            return given[variable][axis]
        name, plate_size = plates.get(variable, {}).get(axis, ("", -1))
        return name if size == plate_size else f"{variable}_dim_{axis}"

    return {
        variable: [name_axis(variable, *pair) for pair in enumerate(shape)]
        for variable, shape in shapes.items()
    }


def _check_dims(groups: Groups, dims: Mapping[str, Any]) -> dict[str, list[str]]:
    ranks: dict[str, int] = {}
    for group_name in groups:
        for variable, shape in _get_draw_shapes(groups, group_name).items():
            ranks[variable] = max(len(shape), ranks.get(variable, 0))
    given = {_sanitize_name(k): [x] if isinstance(x, str) else list(x) for k, x in dims.items()}
    for variable, names in given.items():
        if len(names) > ranks.get(variable, len(names)):
            raise ValueError(
                f"dims[{variable!r}] is {names}, but one draw of it has {ranks[variable]} axes."
            )
    return given


def to_arviz(
    result: Any,
    log_likelihood: bool = False,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    posterior_predictive: bool = False,
    prior: bool = False,
    log_prior: bool | None = None,
    key: Array | None = None,
) -> Any:
    """A result in the form that the installed ArviZ reads.

    For a result of `sample_model`, plates name the dimensions, and the groups `observed_data` and
    `constant_data` hold the model's data. Only such a result has the last three groups below.

    Args:
        result: From `run`, `sample_posterior`, `sample_model` or `chains.load`.
        log_likelihood: Whether to add that group, which `arviz.loo` and `arviz.compare` need. It
            holds `result.log_likelihood()`.
        coords: Labels along each named dimension, such as `{"school": ["A", "B"]}`.
        dims: Names of each variable's axes after chain and draw, such as `{"theta": ["school"]}`.
        posterior_predictive: Whether to add new observations, drawn once for each draw.
        prior: Whether to add `prior` and `prior_predictive`, with 1,000 draws.
        log_prior: Whether to add that group, which prior sensitivity needs. By default, `prior`.
        key: For the predictive and prior draws. By default, `jax.random.key(0)`.

    Returns:
        A DataTree, or InferenceData for ArviZ 0.23, with `posterior`, `sample_stats` and the
        requested groups.

    Examples:
        >>> sampler = js.posterior.mala(
        ...     lambda m, y: (m - y) ** 2 / 2, np.zeros(3), inverse_temperature=3, step_size=0.5
        ... )
        >>> js.run(jax.random.key(0), sampler, 0.0, num_draws=20).to_arviz().posterior.theta.shape
        (1, 20)
    """
    arviz, base = import_extra("arviz", "arviz"), import_extra("arviz_base", "arviz")
    if getattr(result, "fit_shape", ()):
        raise ValueError("to_arviz needs one fit. Take it with select_fit(index).")
    flags = {"posterior_predictive": posterior_predictive, "prior": prior}
    flags["log_prior"] = prior if log_prior is None else log_prior
    requested = [name for name, flag in flags.items() if flag]
    trees, plate_axes = {"posterior": result.draws, "sample_stats": result.stats}, {}
    if log_likelihood:
        trees["log_likelihood"] = result.log_likelihood()
    if hasattr(result, "build_arviz_groups"):
        model_trees, plate_axes = result.build_arviz_groups(requested, key)
        trees |= model_trees
    elif requested:
        raise ValueError(
            f"{requested[0]}=True needs a generative model, which only the result of sample_model "
            "holds."
        )
    groups = {name: jax.tree.map(np.asarray, _name_leaves(tree)) for name, tree in trees.items()}
    groups = {name: group for name, group in groups.items() if group}
    plates, given = _name_plate_dims(groups, plate_axes), _check_dims(groups, dims or {})
    coords = {_sanitize_name(k) if "/" in k else k: x for k, x in (coords or {}).items()}
    tree = base.from_dict({})
    for name, group in groups.items():
        group_dims = _build_dims(_get_draw_shapes(groups, name), plates, given)
        tree[name] = base.from_dict({name: group}, coords=coords, dims=group_dims)[name]
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
