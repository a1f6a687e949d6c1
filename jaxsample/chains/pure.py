"""Run chains inside a JAX transformation, with no host between the steps."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxsample._core.meshes import RowSplit
from jaxsample.chains.core import (
    Carry,
    ChunkOutput,
    PartitionedTree,
    StepRange,
    advance_chains,
    init_chains,
)
from jaxsample.chains.placement import Placement
from jaxsample.chains.result import RunResult, add_diverging_flag, differs_by_chain


class PureEngine:
    """The traceable counterpart of `Engine`. `chains` holds the index of each chain.

    Chains are sharded only if `devices` is given. Sharded data, or a mesh that is set, decides the
    devices itself.
    """

    def __init__(self, key: Array, chains: Any, devices: Sequence[Any] | None = None) -> None:
        self._key, self._chains, self._devices = key, chains, devices

    def _get_placement(self, program: PartitionedTree) -> Placement:
        is_decided = RowSplit.find(program) or not jax.sharding.get_abstract_mesh().empty
        devices = jax.local_devices()[:1] if self._devices is None or is_decided else self._devices
        return Placement(len(self._chains), devices)

    def init(self, program: PartitionedTree, positions: Any) -> Carry:
        """`positions` has one row, or one for each chain."""
        placement = self._get_placement(program)
        arguments = placement.pad((positions, self._chains))
        return placement.trim(init_chains(program, self._key, *arguments, placement.grid(program)))

    def advance(
        self,
        program: PartitionedTree,
        carry: Carry,
        steps: StepRange,
        capacity: int,
        is_learning: bool = False,
        has_record: bool = False,
    ) -> tuple[Carry, ChunkOutput]:
        """As `advance_chains`."""
        placement = self._get_placement(program)
        arguments = *placement.pad((carry, self._chains)), steps, capacity, is_learning
        carry, output = advance_chains(
            program, self._key, *arguments, placement.grid(program), has_record
        )
        return placement.trim((carry, output.unpack()))


def collect_result(
    output: ChunkOutput, first: Any, last: Any, thin: int, transform: Any
) -> RunResult:
    """`first` and `last` are the states before and after the draws."""
    stats, has_moved = (
        add_diverging_flag(output.stats.by_name()),
        differs_by_chain(first.position, last.position),
    )
    return RunResult(output.draws, stats, last, thin, True, has_moved, transform is not None)
