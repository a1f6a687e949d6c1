"""Traversals of a jaxpr: evaluation, dataflow analysis and dependency slicing."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

type Path = tuple[int, ...]  # equation indices, alternating with indices of their sub-jaxprs
type Rule[Value] = Callable[[JaxprEqn, list[Value], Path], Sequence[Value]]

_UNKNOWN_TRIP_COUNT = 50


class LoopLayout(NamedTuple):
    """The operands `constants` and `carry` of a loop feed its body; the rest are scanned over."""

    body_index: int
    constants: slice
    carry: slice


def get_subjaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    if equation.primitive.name == "while":
        return [equation.params["cond_jaxpr"], equation.params["body_jaxpr"]]
    return list(jaxprs_in_params(equation.params))


def get_loop_layout(equation: JaxprEqn) -> LoopLayout:
    if equation.primitive.name == "while":
        first = equation.params["cond_nconsts"]
        start = first + equation.params["body_nconsts"]
        return LoopLayout(1, slice(first, start), slice(start, len(equation.invars)))
    start, carry_count, _ = map(len, equation.params["ft_in"].unpack())
    return LoopLayout(0, slice(0, start), slice(start, start + carry_count))


def is_call(equation: JaxprEqn) -> bool:
    """Whether the equation applies one sub-jaxpr to its operands, once."""
    names = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
    return equation.primitive.name in names


def iterate_equations(
    jaxpr: Jaxpr, path: Path = (), trip_count: int = 1
) -> Iterator[tuple[JaxprEqn, Path, int]]:
    """Every equation at every depth, with its path and an estimate of how often it runs."""
    for index, equation in enumerate(jaxpr.eqns):
        yield equation, (*path, index), trip_count
        is_loop = equation.primitive.name in ("scan", "while")
        length = equation.params.get("length", _UNKNOWN_TRIP_COUNT) if is_loop else 1
        for body_index, body in enumerate(get_subjaxprs(equation)):
            yield from iterate_equations(body, (*path, index, body_index), trip_count * length)


def bind_equation(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def walk_jaxpr[Value](
    jaxpr: Jaxpr,
    inputs: Sequence[Value],
    rule: Rule[Value],
    lift: Callable[[Any], Value] = lambda constant: constant,
    path: Path = (),
) -> list[Value]:
    """Apply `rule` to each top-level equation in order. `lift` makes a value from a constant."""
    values = dict(zip(jaxpr.all_invars, [*map(lift, jaxpr.consts), *inputs], strict=True))

    def read_atoms(atoms: Sequence[Any]) -> list[Value]:
        return [values[atom] if isinstance(atom, Var) else lift(atom.val) for atom in atoms]

    for index, equation in enumerate(jaxpr.eqns):
        outputs = rule(equation, read_atoms(equation.invars), (*path, index))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars)


def join_fields(first: Any, second: Any) -> Any:
    """The union of two facts that are named tuples of sets and flags."""
    return first._make(a | b for a, b in zip(first, second, strict=True))


def propagate_facts[Fact](
    jaxpr: Jaxpr,
    inputs: Sequence[Fact],
    rule: Rule[Fact],
    lift: Callable[[Any], Fact],
    join: Callable[[Fact, Fact], Fact],
    is_opaque: Callable[[JaxprEqn], bool] = lambda equation: False,
) -> list[Fact]:
    """Forward dataflow analysis through calls, branches and loops.

    `rule` sees all other equations, and those that are opaque. A loop's body is revisited until
    `join` leaves its carry unchanged, so the last visit to a path has the final facts.
    """

    def visit(equation: JaxprEqn, facts: list[Fact], path: Path) -> Sequence[Fact]:
        def enter(index: int, operands: Sequence[Fact]) -> list[Fact]:
            body = get_subjaxprs(equation)[index]
            return walk_jaxpr(body, operands, visit, lift, (*path, index))

        name = equation.primitive.name
        if is_call(equation) and not is_opaque(equation):
            return enter(0, facts)
        if name == "cond":
            outputs = enter(0, facts[1:])
            for index in range(1, len(equation.params["branches"])):
                outputs = list(map(join, outputs, enter(index, facts[1:]), strict=True))
            return [join(facts[0], output) for output in outputs]
        if name not in ("scan", "while"):
            return rule(equation, facts, path)
        layout = get_loop_layout(equation)
        carry, scanned = facts[layout.carry], facts[layout.carry.stop :]
        while True:
            outputs = enter(layout.body_index, [*facts[layout.constants], *carry, *scanned])
            previous, carry = carry, list(map(join, carry, outputs, strict=False))
            if carry == previous:
                break
        if name == "scan":
            return [*carry, *outputs[len(carry) :]]
        (predicate,) = enter(0, [*facts[: layout.constants.start], *carry])
        return [join(predicate, fact) for fact in carry]

    return walk_jaxpr(jaxpr, inputs, visit, lift)


def filter_variables(atoms: Sequence[object]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def find_dependencies(
    jaxpr: Jaxpr, outputs: Sequence[object], known: Collection[Var] = ()
) -> tuple[list[JaxprEqn], list[Var]]:
    """The top-level equations from `known` to `outputs`, and every variable that they read."""
    variables, equations = dict.fromkeys(filter_variables(outputs)), []
    for equation in reversed(jaxpr.eqns):
        if any(var in variables and var not in known for var in equation.outvars):
            equations.append(equation)
            variables.update(dict.fromkeys(filter_variables(equation.invars)))
    return equations[::-1], list(variables)
