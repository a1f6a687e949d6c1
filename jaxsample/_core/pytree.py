"""Frozen dataclasses that are pytrees, with a constructor that can check its arguments."""

import dataclasses
from typing import Any, dataclass_transform

import jax

# Records that the host builds from NumPy arrays, and that kernels see as JAX arrays.
type Leaf = Any


def static(**options: Any) -> Any:
    """A field that belongs to the tree's structure: a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


def set_fields[T](instance: T, **values: Any) -> T:
    vars(instance).update(values)
    return instance


def replace_unchecked[T](instance: T, **changes: Any) -> T:
    return set_fields(object.__new__(type(instance)), **{**vars(instance), **changes})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Unlike `register_dataclass`, this keeps `__post_init__` out of JAX's own rebuilds."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(instance)
        return [values[name] for name in leaves], tuple([values[name] for name in fixed])

    def flatten_with_keys(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(instance)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        values = dict(zip(leaves + fixed, (*children, *structure), strict=True))
        return set_fields(object.__new__(cls), **values)

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
