"""A NumPyro model on all its data, traced into one graph."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var

from jaxsample._core.checks import is_traced
from jaxsample.interop.numpyro import sites
from jaxsample.interop.numpyro.arguments import ModelCall, convert_arguments, widen_integers
from jaxsample.interop.numpyro.graph import Graph
from jaxsample.interop.numpyro.handlers import UnsupportedModelError
from jaxsample.interop.numpyro.sites import Layout, Values

_MAX_LISTED_NAMES = 8


class Outputs(NamedTuple):
    values: Values  # of continuous latent and deterministic sites
    log_prior: Array  # all but the likelihood, with the Jacobians
    loss: Array
    terms: Values  # of the log density, by site and not summed
    totals: Values  # their sums
    row_terms: Values  # those of the likelihood, with one entry for each row if there is a plate
    log_likelihoods: Values  # of the observed terms, without `handlers.scale`
    observations: Values
    noise_keys: Values
    frozen_params: Values
    placeholder: Array


def _compute_outputs(call: ModelCall, layout: Layout, params: Values) -> Outputs:
    evaluation, plate = sites.evaluate_model(call, layout, params), layout.plate
    terms, trace = evaluation.log_probs, evaluation.trace
    coupled = layout.enumeration.coupled_sites if layout.enumeration else []
    observed = {name: site for name, site in trace.items() if site.get("is_observed")}
    unscaled = {
        name: site["fn"].log_prob(site["value"])
        for name, site in observed.items()
        if site["scale"] is not None and name not in coupled
    }
    totals = {name: sites.sum_terms([term]) for name, term in terms.items()}
    prior = [total for name, total in totals.items() if name not in layout.likelihood]
    return Outputs(
        evaluation.values,
        sites.sum_terms([evaluation.log_jacobian, *prior]),
        -sites.sum_terms([totals[name] for name in layout.likelihood]),
        terms,
        totals,
        {
            name: sites.sum_within_rows(evaluation, name, plate) if plate else terms[name]
            for name in layout.likelihood
        },
        {name: unscaled.get(name, terms[name]) for name in layout.observed},
        {name: jnp.asarray(x["value"]) for name, x in observed.items() if not sites.is_factor(x)},
        evaluation.context.noise_keys,
        evaluation.context.frozen_params,
        evaluation.placeholder,
    )


class TracedModel:
    """`outputs` holds atoms of `graph`, from which its functions are built."""

    def __init__(self, call: ModelCall) -> None:
        self.call, self.layout = call, sites.find_layout(call)
        self.graph = Graph(partial(_compute_outputs, call, self.layout), self.layout.params)
        self.outputs: Outputs = self.graph.outputs

    @property
    def has_tracers(self) -> bool:
        return is_traced(self.graph.jaxpr.consts)

    def _depends_on(self, outputs: Any, atoms: Iterable[Any]) -> bool:
        variables = set(self.graph.list_dependencies(outputs))
        return any(isinstance(atom, Var) and atom in variables for atom in atoms)

    def select_values(self) -> Values:
        """Deterministic sites that depend on a discrete site have no value until that is drawn."""
        return {
            name: value
            for name, value in self.outputs.values.items()
            if name in self.layout.params
            or not (self.layout.enumeration and self._depends_on(value, [self.outputs.placeholder]))
        }

    def select_observations(self) -> Values:
        """An "observation" that the model computes from latent sites is not data."""
        return {
            name: value
            for name, value in self.outputs.observations.items()
            if not self._depends_on(value, self.graph.params)
            # A scan is one equation, so all its outputs seem to depend on the parameters.
            or self._is_scan_output(value)
        }

    def _is_scan_output(self, atom: Any) -> bool:
        return any(x.primitive.name == "scan" and atom in x.outvars for x in self.graph.jaxpr.eqns)

    def select_log_likelihoods(self) -> Values:
        """Without the factors that belong to the prior: those with no entry for each datum."""
        terms, observations = self.outputs.log_likelihoods, self.select_observations()
        marginal_name = self.layout.enumeration and self.layout.enumeration.name
        likelihoods = {
            name: term
            for name, term in terms.items()
            if name in observations
            or name == marginal_name
            or any(
                size > 1 and size in constant.shape
                for constant in self.graph.find_constants(term).values()
                for size in term.aval.shape
            )
        }
        return likelihoods or terms

    def check_all_sites_sampled(self) -> None:
        outputs = self.outputs
        used = set(self.graph.list_dependencies((outputs.terms, outputs.values)))
        if frozen := [
            name for name, x in outputs.frozen_params.items() if isinstance(x, Literal) or x in used
        ]:
            names = ", ".join(frozen[:_MAX_LISTED_NAMES]) + ", …" * (
                len(frozen) > _MAX_LISTED_NAMES
            )
            raise UnsupportedModelError(
                f"These numpyro.param sites have no prior, and would stay at their initial values: "
                f"{names}. Use numpyro.sample, or random_flax_module with a prior whose keys name "
                "every weight. To keep sites fixed, pass their names as fixed_params, or True."
            )
        for label, key in outputs.noise_keys.items():
            if self._depends_on(outputs.terms, [key]):
                raise UnsupportedModelError(
                    f"The log density depends on random numbers that are not sampled: "
                    f"{label.partition(': ')[2]} draws them. Make them a visible numpyro.sample "
                    "site. To keep them fixed, draw them with a key such as jax.random.key(0)."
                )


def _trace_converting_arguments(call: ModelCall) -> TracedModel:
    """A model may use its frames and labels as they are, so they are converted only if it fails."""
    try:
        return TracedModel(call)
    except UnsupportedModelError:
        raise
    except (TypeError, ValueError) as error:
        try:
            converted = convert_arguments(call)
        except ValueError as cause:
            summary = str(error).partition("\n")[0]
            raise ValueError(f"{cause} The model failed with: {summary}") from error
        try:
            return TracedModel(converted)
        except UnsupportedModelError:
            raise
        except Exception:
            raise error from None


def _collect_constant_values(model: TracedModel) -> set[bytes]:
    jaxpr = model.graph.jaxpr
    literals = [x.val for equation in jaxpr.eqns for x in equation.invars if isinstance(x, Literal)]
    arrays = [x for x in (*jaxpr.consts, *literals) if not is_traced(x)]
    numbers = [x for x in arrays if jnp.issubdtype(jax.typeof(x).dtype, jnp.number)]
    return {np.asarray(x).real.astype(float).tobytes() for x in numbers}


def trace_model(call: ModelCall) -> TracedModel:
    """Raises for a model that can't be sampled as it is written."""
    model = _trace_converting_arguments(call)
    # NumPy overflows before JAX sees anything, which shows as other constants with wide integers.
    if widened_call := widen_integers(model.call):
        with suppress(TypeError, ValueError):  # the model requires those very dtypes
            widened = TracedModel(widened_call)
            if not _collect_constant_values(widened) <= _collect_constant_values(model):
                model = widened
    model.check_all_sites_sampled()
    return model
