"""Runs of a model that draw its sites: from the prior, or given a draw from the posterior."""

from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers

from jaxsample.interop.numpyro import sites
from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.discrete_posterior import sample_discrete_posterior
from jaxsample.interop.numpyro.draws import check_outputs_fit, map_draws
from jaxsample.interop.numpyro.enumeration import Enumeration
from jaxsample.interop.numpyro.graph import Graph
from jaxsample.interop.numpyro.handlers import ModelContext, Site, isolate_traces
from jaxsample.interop.numpyro.sites import Values


def _collect_values(model: handlers.Messenger, call: ModelCall) -> Values:
    with isolate_traces():
        trace = handlers.trace(model).get_trace(*call.args, **call.kwargs)
    return {
        name: site["value"]
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic")
    }


def simulate_sites(call: ModelCall, observed: Collection[str], key: Array, given: Values) -> Values:
    """Draw the latent sites that are not `given`, and new values of the `observed` sites."""

    def substitute(site: Site) -> Array | None:
        if site["type"] != "sample" or site["name"] in given:
            return given.get(site["name"]) if site["type"] == "sample" else None
        if site["name"] not in observed:
            return None
        shape = np.broadcast_shapes(sites.get_value_batch_shape(site), site["fn"].batch_shape)
        value = site["fn"].expand(shape).sample(numpyro.prng_key())
        return value.astype(jnp.result_type(value, site["value"]))  # a scan's carry keeps its dtype

    seeded = handlers.seed(ModelContext(call, None), key)
    return _collect_values(handlers.substitute(seeded, substitute_fn=substitute), call)


def infer_discrete_sites(
    call: ModelCall, enumeration: Enumeration, key: Array, given: Values
) -> Values:
    """Draw the discrete sites from their posterior, `given` the continuous latent sites."""
    create_context = partial(ModelContext, call, partial(jax.random.fold_in, key, 1))
    with isolate_traces():
        discrete = sample_discrete_posterior(
            jax.random.fold_in(key, 0), create_context, call, given, enumeration
        )
    return _collect_values(handlers.substitute(create_context(), data=given | discrete), call)


def map_simulation(
    simulate: partial[Values],
    names: Collection[str],
    key: Array,
    draws: Values,
    shape: tuple[int, ...],
) -> Values:
    """The sites `names` of `simulate(key, draw)`, for draws whose leading axes have `shape`."""
    inputs = jax.random.split(key, shape), draws
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), inputs)
    graph = Graph(lambda pair: simulate(*pair), specs)
    function = graph.build_function({k: x for k, x in graph.outputs.items() if k in names})
    count, remedy = shape[0] * shape[1], "Keep fewer draws, with a larger `thin`."
    check_outputs_fit(f"{count:,} draws of {', '.join(names)}", function, specs, count, remedy)
    return map_draws(function, inputs)
