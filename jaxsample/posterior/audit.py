"""The audit of a run that skipped delayed acceptance."""

from collections.abc import Iterator
from operator import itemgetter

import jax
import numpy as np
from jax import Array

from jaxsample._core.compilation import bounded_jit
from jaxsample.chains.core import StepRange
from jaxsample.chains.host import HostLoop
from jaxsample.chains.result import RunResult
from jaxsample.posterior.kernels.tuned import TunedSampler
from jaxsample.posterior.model.model import Params
from jaxsample.posterior.surrogate.energy import Surrogate

_AUDIT_DRAWS = 256  # a surrogate may be wrong in a tail alone
# To first order, the error of a posterior mean is at most this many standard deviations.
_MAX_LOG_WEIGHT_SD = 0.1


def _iterate_positions(loop: HostLoop, result: RunResult) -> Iterator[Params]:
    """Evenly spaced draws. If they are too few, or `transform` replaced them, the chains run on."""
    num_chains, draws = result.stats["batch_size"].shape
    (step, chains), per_chain, engine = loop.at, -(-_AUDIT_DRAWS // num_chains), loop.engine
    for index in range(per_chain):
        if engine.transform is None and draws >= per_chain:
            stack = jax.tree.map(
                itemgetter((slice(None), index * draws // per_chain)), result.draws
            )
        else:
            steps = StepRange(step + index, step + index + 1, step + index, 1)
            chains, _ = engine.advance(chains, steps)
            stack = engine.fetch(chains).state.position
        yield from (jax.tree.map(itemgetter(chain), stack) for chain in range(num_chains))


@bounded_jit
def _compute_log_weight(surrogate: Surrogate, position: Array) -> Array:
    return surrogate.compute_weight(position).log_weight


def audit_surrogate(loop: HostLoop, sampler: TunedSampler, result: RunResult) -> None:
    surrogate, layout = sampler.kernel.surrogate, sampler.kernel.layout
    # One at a time: on CPU devices, concurrent passes over sharded rows deadlock.
    positions = map(layout.flat, _iterate_positions(loop, result))
    sd = np.std([float(_compute_log_weight(surrogate, x)) for x in positions])
    if not sd <= _MAX_LOG_WEIGHT_SD:
        raise ValueError(
            f"The surrogate is off at rho = {float(surrogate.rho):.3g}: over the draws, "
            f"log(posterior / surrogate) has standard deviation {sd:.2g}, above "
            f"{_MAX_LOG_WEIGHT_SD}. Use exact=True, or a larger rho."
        )
