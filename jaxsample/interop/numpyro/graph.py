"""A function that is traced once, and then sliced into the programs that the sampler runs.

A slice holds only what its outputs need, so the prior never reads the rows. Work on the data
alone, such as log(y!) or a check of the support, is done once and not at every step. NumPyro's
handlers, which are slow, do not run again.
"""

import pickle
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, Var
from jax.tree_util import Partial

from jaxsample._core.backend import use_full_precision
from jaxsample._core.checks import is_traced
from jaxsample._core.compilation import bounded_jit
from jaxsample._core.jaxprs import filter_variables, find_dependencies
from jaxsample._core.loops import cast_varying
from jaxsample._core.programs import Program, Tree, copy_if_mutable, map_constants
from jaxsample._core.snapshots import describe_outline, list_constants, restore_constants
from jaxsample.interop.numpyro.special import replace_log_beta

_MAX_INLINED_SIZE = 1024  # entries of a constant that is left for the compiler to fold


def _get_max_size(atoms: Sequence[object]) -> int:
    return max((getattr(var.aval, "size", 0) for var in filter_variables(atoms)), default=0)


@partial(bounded_jit, static_argnames="by_row")
def _derive_data(program: Partial, data: list[Array], by_row: bool) -> list[Array]:
    return (jax.vmap(program) if by_row else program)(data)


def trace_function(function: Callable[..., Tree], *inputs: Tree) -> tuple[Jaxpr, Tree]:
    """The jaxpr and the shapes of the outputs. An error is raised once the trace has finished.

    JAX never frees a trace that an error interrupts. It would then reuse that trace's float32
    conversions of float64 arrays, even after those arrays change.
    """
    errors = []

    def call(*args: Tree) -> Tree:
        try:
            return function(*args)
        except Exception as error:
            errors.append(error)

    with use_full_precision():
        traced = jax.make_jaxpr(call, return_shape=True)(*inputs)
    if errors:
        del traced
        raise errors.pop()
    return traced


class _Slice(Program):
    """From some atoms of a graph to others. They are given by index, so that it can be pickled."""

    def __init__(
        self, graph: Graph, inputs: list[int], outputs: list[int], structure: Any, compact: bool
    ) -> None:
        self._arguments = graph, inputs, outputs, structure, compact
        invars, outvars = ([graph.atoms[i] for i in indices] for indices in (inputs, outputs))
        equations, variables = find_dependencies(graph.jaxpr, outvars, set(invars))
        inlined = [var for var in variables if var in graph.constants and var not in invars]
        jaxpr = graph.jaxpr.replace(
            constvars=inlined,
            consts=[graph.constants[var] for var in inlined],
            invars=invars,
            outvars=outvars,
            eqns=equations,
        )
        super().__init__(replace_log_beta(jaxpr) if compact else jaxpr, structure)

    def __call__(self, *trees: Tree) -> Tree:
        # Under shard_map, a jaxpr accepts only inputs that vary over the axes it was traced for.
        pairs = zip(jax.tree.leaves(trees), self.jaxpr.in_avals, strict=True)
        return super().__call__(
            [cast_varying(x, aval.manual_axis_type.varying) for x, aval in pairs]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slice, self._arguments


class Graph:
    """`function(params, *row)`. `outputs` has its result's structure, with atoms as leaves."""

    def __init__(self, function: Callable[..., Tree], params: Tree, *row: Tree) -> None:
        self._source = function, (params, *row), jax.enable_x64.value
        traced, shapes = trace_function(function, params, *row)
        self.jaxpr = map_constants(copy_if_mutable, traced)
        self._structure, count = jax.tree.structure(shapes), len(jax.tree.leaves(params))
        self.params, self._row = self.jaxpr.invars[:count], self.jaxpr.invars[count:]

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the function is, with the constants of this trace."""
        return _restore_graph, (
            *self._source,
            describe_outline(self.jaxpr),
            list_constants(self.jaxpr),
        )

    @cached_property
    def outputs(self) -> Tree:
        return jax.tree.unflatten(self._structure, self.jaxpr.outvars)

    @cached_property
    def constants(self) -> dict[Var, Any]:
        return dict(zip(self.jaxpr.constvars, self.jaxpr.consts, strict=True))

    @cached_property
    def atoms(self) -> list[Any]:
        intermediates = [var for equation in self.jaxpr.eqns for var in equation.outvars]
        return [*self.jaxpr.all_invars, *intermediates, *self.jaxpr.outvars]

    def list_dependencies(self, outputs: Tree, known: Collection[Var] = ()) -> list[Var]:
        return find_dependencies(self.jaxpr, jax.tree.leaves(outputs), known)[1]

    def find_constants(self, outputs: Tree) -> dict[Var, Any]:
        variables = self.list_dependencies(outputs)
        return {var: self.constants[var] for var in variables if var in self.constants}

    def slice(self, inputs: Sequence[Var], outputs: Tree, compact: bool = True) -> Program:
        """A function of trees whose leaves, in order, are the values of `inputs`."""
        leaves, structure = jax.tree.flatten(outputs)
        indices = {id(atom): index for index, atom in enumerate(self.atoms)}
        invars, outvars = ([indices[id(x)] for x in atoms] for atoms in (inputs, leaves))
        return _Slice(self, invars, outvars, structure, compact)

    def _find_static_variables(self, data: Collection[Var]) -> set[Var]:
        """What follows from the data without the parameters, and takes no more memory."""
        static, varying = set(data), set(self.params)
        varying.update(var for var, x in self.constants.items() if is_traced(x) and var not in data)
        for equation in self.jaxpr.eqns:
            inputs = filter_variables(equation.invars)
            known = [var for var in inputs if var in static]
            expands = known and _get_max_size(equation.outvars) > _get_max_size(known)
            if varying.intersection(inputs) or expands:
                varying.update(equation.outvars)
            elif known:
                static.update(equation.outvars)
        return static

    def _precompute(self, outputs: Tree, data: dict[Var, Array], by_row: bool) -> dict[Var, Array]:
        """The last static values on the way from `data` to `outputs`."""
        static = self._find_static_variables(data)
        needed = [var for var in self.list_dependencies(outputs, static) if var in static]
        if derived := [var for var in needed if var not in data]:
            # Checkpoints hash these values, so JAX's own log-beta computes them.
            program = Partial(self.slice(list(data), derived, compact=False))
            values = _derive_data(program, list(data.values()), by_row)
            data = data | dict(zip(derived, values, strict=True))
        return {var: data[var] for var in needed}

    def build_function(self, outputs: Tree, *, precompute: bool = False) -> Partial:
        """params -> `outputs`. Large and traced constants are its arguments."""
        data = {
            var: value if is_traced(value) else jax.device_put(value)
            for var, value in self.find_constants(outputs).items()
            if is_traced(value) or value.size > _MAX_INLINED_SIZE
        }
        if precompute:
            data = self._precompute(outputs, data, False)
        return Partial(self.slice([*data, *self.params], outputs), list(data.values()))

    def build_row_function(self, columns: Sequence[Array]) -> tuple[Partial, list[Array]]:
        """(params, example) -> the outputs, and the examples that it takes for `columns`."""
        data = self._precompute(self.outputs, dict(zip(self._row, columns, strict=True)), True)
        tracers = {v: x for v, x in self.find_constants(self.outputs).items() if is_traced(x)}
        program = self.slice([*tracers, *self.params, *data], self.outputs)
        return Partial(program, *tracers.values()), list(data.values())


def _restore_graph(
    function: Callable[..., Tree], inputs: Any, has_x64: bool, outline: Any, constants: list[Any]
) -> Graph:
    """Pickled results refer to this name."""
    with jax.enable_x64(has_x64):
        graph = Graph(function, *inputs)
    if describe_outline(graph.jaxpr) != outline:
        raise pickle.UnpicklingError("The model now traces to another program.")
    graph.jaxpr = restore_constants(graph.jaxpr, constants)
    return graph
