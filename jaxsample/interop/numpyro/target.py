"""A NumPyro model as a loss, data, a prior and a start: by rows where that is shown to be right."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsample._core.checks import is_tracing
from jaxsample._core.compilation import jit_unoptimized
from jaxsample.interop.numpyro import initialization
from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.initialization import InitStrategy
from jaxsample.interop.numpyro.rows import Likelihood, do_rows_agree, join_rows, split_rows
from jaxsample.interop.numpyro.sites import Values
from jaxsample.interop.numpyro.tracing import trace_model
from jaxsample.interop.numpyro.validation import check_indices_and_overflow, check_precision

_PROBE_RADII = (0.0, 0.5, 2.0)


def _compute_audit(terms: Partial, rows: Likelihood | None, params: Values) -> tuple[Any, ...]:
    losses = rows and jax.vmap(rows.loss_fn, (None, 0))(params, rows.data)
    return *terms(params), losses


_compute_audit_jit = jit_unoptimized(_compute_audit)


class Target:
    """The pieces of a model's posterior.

    Attributes:
        rows: None if the model is not split, and `why_not_split` then gives the reason.
        start: Unconstrained parameters at which the density is finite.
        initializer: If there is an `init_strategy`, key -> a chain's start.
        is_traced: Whether this is under a JAX transformation, where no value can be read. The model
            is then split only if it `must_subsample`, and `is_split_valid` replaces `verify_split`.
    """

    def __init__(
        self,
        key: Array,
        call: ModelCall,
        split: bool = True,
        init_strategy: InitStrategy | None = None,
        must_subsample: bool = False,
    ) -> None:
        self.model = model = trace_model(call)
        check_precision(model)
        graph, outputs = model.graph, model.outputs
        self.log_prior = graph.build_function(outputs.log_prior, precompute=True)
        self.constrain = graph.build_function(model.select_values())
        self.is_traced = model.has_tracers or is_tracing(key)
        self.rows: Likelihood | None = None
        self.why_not_split: str | None = "split is False"
        if split and self.is_traced and not must_subsample:
            self.why_not_split = "under jit or vmap, only a given rho splits the rows"
        elif split:
            self.rows, self.why_not_split = split_rows(model)
        self._audit_inputs = graph.build_function((outputs.totals, outputs.row_terms)), self.rows

        self.initializer = None
        if init_strategy is not None:
            self.initializer = initialization.create_initializer(model, init_strategy, key)
        if self.is_traced:
            check_indices_and_overflow(model, self._draw_noises()[1])
            self.start = (
                self.initializer(key)
                if self.initializer
                else initialization.select_traced_start(model)
            )
            return
        if self.initializer:
            candidates = iter(
                [jax.device_get(initialization.apply_function(self.initializer, key))]
            )
        else:
            candidates = initialization.generate_default_starts(model)
        self.start = self._find_start(candidates)
        probes = (jax.tree.map(np.add, self.start, noise) for noise in self._draw_noises())
        self.verify_split(probes, in_posterior=False)

    def _draw_noises(self) -> list[Values]:
        rng = np.random.default_rng(1)
        return [initialization.draw_noise(self.model, rng, radius) for radius in _PROBE_RADII]

    def _audit(self, params: Values) -> tuple[Values, Values, Any]:
        """Each site's total, each row's terms on all the data, and each row's loss."""
        return jax.device_get(_compute_audit_jit(*self._audit_inputs, params))

    def _find_start(self, candidates: Iterable[Values]) -> Values:
        for start in candidates:
            leaves = jax.tree.leaves((start, self._audit(start)[0]))
            if is_finite := all(np.isfinite(leaf).all() for leaf in leaves):
                break
        # An index out of range may be why no start is finite.
        check_indices_and_overflow(self.model, start)
        if not is_finite:
            raise ValueError(initialization.describe_nonfinite_start(self.model, start))
        return start

    def build_likelihood(self) -> Likelihood:
        return self.rows or join_rows(self.model)

    def verify_split(self, points: Iterable[Values], in_posterior: bool) -> bool:
        """A mismatch at any of the `points` drops `rows`."""
        if not self.rows or all(do_rows_agree(*self._audit(x)[1:], in_posterior) for x in points):
            return True
        assert self.model.layout.plate
        plate_name = self.model.layout.plate.name
        self.rows, self.why_not_split = (
            None,
            f"a row of plate {plate_name!r} depends on the other rows",
        )
        return False

    def is_split_valid(self, positions: Values) -> Array:
        """In a trace: whether the rows agree around the start, and at the stacked `positions`."""

        def check_point(in_posterior: bool, params: Values) -> Array:
            _, row_terms, losses = _compute_audit(*self._audit_inputs, params)
            return do_rows_agree(row_terms, losses, in_posterior)

        probes = jax.tree.map(
            lambda x, *noises: x + np.stack(noises), self.start, *self._draw_noises()
        )
        return jnp.all(jax.lax.map(partial(check_point, False), probes)) & jnp.all(
            jax.lax.map(partial(check_point, True), positions)
        )
