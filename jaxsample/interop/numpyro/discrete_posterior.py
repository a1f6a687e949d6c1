"""Exact draws of enumerated sites, given the continuous ones. NumPyro has none under scan.

Add a potential for each value of each discrete site to the log density. The gradient of the
marginal log density in that potential is then the posterior probability of that value, and a very
negative potential conditions on the others. Sites are drawn one after another in this way. The
entries of a plate are independent, and so are the gaps between known steps of a Markov chain, which
therefore takes log₂(steps) rounds of bisection.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array, lax
from numpyro import handlers
from numpyro.distributions import Exponential
from numpyro.ops.indexing import Vindex
from numpyro.primitives import Messenger

from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.enumeration import (
    Enumeration,
    compute_marginal_log_prob,
    strip_history_prefix,
)
from jaxsample.interop.numpyro.handlers import Site, wrap_bodies
from jaxsample.interop.numpyro.sites import Values

_EXCLUDING_POTENTIAL = -1e3  # finite, so that gradients are too
_SUFFIX = " potential"


class _AddPotentials(Messenger):
    def __init__(self, potentials: Values, model: Callable) -> None:
        super().__init__(model)
        self._potentials = potentials

    def process_message(self, msg: Site) -> None:
        wrap_bodies(msg, partial(_AddPotentials, self._potentials))

    def postprocess_message(self, msg: Site) -> None:
        name = strip_history_prefix(msg.get("name", ""))
        is_repeated = "has_potential" in msg or "_control_flow_done" in msg
        if msg["type"] != "sample" or name not in self._potentials or is_repeated:
            return
        msg["has_potential"], potential = True, self._potentials[name]
        if (step := msg["infer"].get("_scan_current_index")) is not None:
            potential = potential[step]
        # Unlike numpyro.factor, this works under an enumerated scan. Its log density is −value.
        energy = -Vindex(potential)[..., msg["value"]]
        numpyro.sample(name + _SUFFIX, Exponential(validate_args=False), obs=energy)


def _describe_sites(model: Callable, call: ModelCall, given: Values, names: list[str]) -> Any:
    """Zero potentials, and for each site its number of plates and whether it is under scan."""
    sizes = {}

    def substitute(site: Site) -> Any:
        if site["type"] == "sample" and site["name"] in names:
            sizes[site["name"]] = len(site["fn"].enumerate_support(expand=False))
            return jnp.zeros(site["fn"].batch_shape, int)
        return given.get(site["name"])

    substituted = handlers.substitute(model, substitute_fn=substitute)
    trace = handlers.trace(substituted).get_trace(*call.args, **call.kwargs)
    potentials = {name: jnp.zeros((*trace[name]["value"].shape, sizes[name])) for name in names}
    stages = {
        name: (len(trace[name]["cond_indep_stack"]), "_control_flow_done" in trace[name])
        for name in names
    }
    return potentials, stages


def sample_discrete_posterior(
    key: Array,
    create_model: Callable[[], Callable],
    call: ModelCall,
    given: Values,
    enumeration: Enumeration,
) -> Values:
    names = enumeration.discrete_sites
    if enumeration.history_length > 1:
        raise ValueError(f"The discrete sites {names} can't be drawn under scan with history > 1.")
    potentials, stages = _describe_sites(create_model(), call, given, names)
    coupled = enumeration.coupled_sites + [name + _SUFFIX for name in names]

    @jax.jit
    @jax.grad
    def compute_probabilities(potentials: Values) -> Array:
        model = _AddPotentials(potentials, create_model())
        tilted = enumeration._replace(coupled_sites=coupled)
        return compute_marginal_log_prob(model, call, given, tilted).sum()

    def draw_sites(group: list[str], round_index: Any, potentials: Values) -> Values:
        for name in group:
            site_key = jax.random.fold_in(jax.random.fold_in(key, names.index(name)), round_index)
            logits = jnp.log(jnp.maximum(compute_probabilities(potentials)[name], 0))
            is_drawn = jax.nn.one_hot(jax.random.categorical(site_key, logits), logits.shape[-1])
            potential = _EXCLUDING_POTENTIAL * (1 - is_drawn)
            if stages[name][1]:
                stride = 2 ** (len(potential).bit_length() - 1) >> round_index
                is_due = jnp.arange(1, len(potential) + 1) % (2 * stride) == stride
                is_due &= stride > 0
                is_due = is_due.reshape(-1, *[1] * (potential.ndim - 1))
                potential = jnp.where(is_due, potential, potentials[name])
            potentials = potentials | {name: potential}
        return potentials

    for stage in sorted(set(stages.values())):
        group = [name for name in names if stages[name] == stage]
        round_count = max(len(potentials[x]) for x in group).bit_length() if stage[1] else 1
        potentials = lax.fori_loop(0, round_count, partial(draw_sites, group), potentials)
    return {name: potential.argmax(-1) for name, potential in potentials.items()}
