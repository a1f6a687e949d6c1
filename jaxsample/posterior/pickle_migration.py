"""Convert the sampler and the state of a result that was pickled with checkpoint format 2."""

import io
import pickle
from collections import namedtuple
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxsample._core.pytree import replace_unchecked
from jaxsample.posterior.kernels.hmc import HMC, HMCParameters, TrajectoryDistribution
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.step_size import StepSizeTarget
from jaxsample.posterior.kernels.tuned import TunedSampler, TunedState
from jaxsample.posterior.model.layout import call_with_flat

# What stands in for each pickled name, after "jaxsample.posterior.".
_REPLACEMENTS = {
    "adaptation.step_size.Goal": StepSizeTarget,
    "kernels.hamiltonian.Hamiltonian": SimpleNamespace,
    "kernels.hamiltonian.HamiltonianState": SimpleNamespace,
    "kernels.hamiltonian.Jitter": TrajectoryDistribution,
    "kernels.metric.Metric": MassMatrix,
    "kernels.transition.Momentum": namedtuple("Momentum", "value slice_variable"),
    "kernels.transition.Persistence": namedtuple("Persistence", "probability error_scale"),
    "kernels.tuned.TunedSampler": SimpleNamespace,
    "model.layout._of_flat": call_with_flat,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".removeprefix("jaxsample.posterior.")
        return _REPLACEMENTS.get(path) or super().find_class(module, name)


def migrate_pickled_sampler(sampler: bytes, state: bytes) -> tuple[TunedSampler, TunedState]:
    old, (inner, weight, _) = (_Unpickler(io.BytesIO(x)).load() for x in (sampler, state))
    kernel, point = old.kernel, inner.point
    parameters = HMCParameters(
        np.exp(kernel.log_step), kernel.metric, kernel.jitter, *kernel.persistence or ()
    )
    hmc = HMC(kernel.surrogate, kernel.layout, parameters, kernel.checks_with_batch)
    tuned = TunedSampler(
        hmc, old.num_steps, kernel.adaptation, kernel.baseline, old.check, old.checks_per_pass
    )
    placeholder = tuned.build_placeholder(point.position)
    current = placeholder.point._replace(energy=point.energy.total, gradient=point.gradient)
    chain = placeholder.chain
    new_inner = chain.inner._replace(hmc=replace_unchecked(chain.inner.hmc, point=current))
    chain = chain._replace(inner=new_inner, weight=weight)
    return tuned, tuned.reset_history(placeholder._replace(chain=chain))
