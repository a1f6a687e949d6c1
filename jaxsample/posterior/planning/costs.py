"""The costs of leapfrog steps and of delayed acceptance, in the units of `Structure`."""

from typing import NamedTuple

from jaxsample._core.backend import is_accelerator
from jaxsample._core.loops import scale_for_backend
from jaxsample.posterior.adaptation.state import WarmupConfig
from jaxsample.posterior.adaptation.target import estimate_step_cost
from jaxsample.posterior.model.model import Model
from jaxsample.posterior.model.structure import Structure
from jaxsample.posterior.planning.batch_design import BatchDesign

_BATCH_COST, _GATHER_COST = 6000.0, 8.0
_TAYLOR_FACTORS = {"average": 1.0, "taylor1": 2.0, "taylor2": 3.0}
_MAX_JOINT_CHECK_NOISE = 0.05
_SHARED_CHECK_COUNTS, _MIN_SHARED_PASS_COST = (8, 16, 32), 3e4
_LAUNCH_COST = 2e4  # a nominal figure for the kernels of one forward pass
_READ_FACTOR = 5.0  # reading the data, relative to the arithmetic for one candidate


def scale_to_device(structure: Structure, num_chains: int) -> Structure:
    """On an accelerator, all chains share each kernel launch, and rows cost far less."""
    if not is_accelerator():
        return structure
    per_row = structure.per_row * num_chains / scale_for_backend(1)
    return structure._replace(fixed=structure.fixed + _LAUNCH_COST, per_row=per_row)


def allows_joint_check(design: BatchDesign) -> bool:
    """Whether the check may include the minibatch energy, which makes it a plain forward pass."""
    return design.noise < _MAX_JOINT_CHECK_NOISE


class CheckPlan(NamedTuple):
    cost: float  # for one draw
    checks_per_pass: int


def should_share_data(structure: Structure, row_count: int) -> bool:
    """Whether chains gain from reading the data together. A batched scatter is 3 times slower."""
    is_tall = row_count > 1 and structure.per_row * row_count > _MIN_SHARED_PASS_COST
    return is_tall and not structure.indexes_params


def estimate_batch_step_cost(config: WarmupConfig, row_count: float, kind: str) -> float:
    """Of one leapfrog step on a minibatch, with the control variate `kind`."""
    expansion = (_TAYLOR_FACTORS[kind] - 1) * config.structure.gradient(row_count)
    return (
        estimate_step_cost(config, row_count) + expansion + _BATCH_COST + _GATHER_COST * row_count
    )


def plan_checks(config: WarmupConfig, model: Model, design: BatchDesign) -> CheckPlan:
    """The cheapest. A failed check costs a pass, because the candidates after it are lost."""
    single = config.structure.forward(model.n)
    # Under vmap, a pass for one chain is a pass for all.
    lanes = config.num_chains if is_accelerator() or len(model.dataset.sizes) > 1 else 1
    can_share = allows_joint_check(design) and single > _MIN_SHARED_PASS_COST
    limit = can_share * scale_for_backend(max(_SHARED_CHECK_COUNTS))  # of a CPU's cache
    counts = 1, *(count for count in _SHARED_CHECK_COUNTS if count * lanes <= limit)
    reading = 0 if config.structure.is_network else _READ_FACTOR

    def estimate_cost(count: int) -> float:
        passes = 1 + (count - 1) * (1 - design.max_accept_prob**lanes)
        return single * (count + reading) / (1 + reading) * passes / count

    return min(CheckPlan(estimate_cost(count), count) for count in counts)
