"""Select the sampling method for each σ."""

from functools import cache
from typing import NamedTuple

import numpy as np

from jaxsample._core.checks import is_traced
from jaxsample.spd._engine.arrays import Tensor
from jaxsample.spd._spectrum.envelopes import (
    compute_chamber_log_acceptance,
    compute_hermite_log_acceptance,
)
from jaxsample.spd._spectrum.screen import find_sigma_at_rate
from jaxsample.spd._spectrum.tables import make_full_grid
from jaxsample.spd._spectrum.transport import MAX_COUPLING, count_required_steps

METHODS = ("auto", "rejection", "slice")
ENVELOPES = ("hermite", "chamber")
MIN_ACCEPTANCE = 1e-4  # below this, rejection raises an error

_MIN_ACCEPTANCE_AGAINST_SLICE = 2e-3
# With a smaller n or a higher acceptance rate, the screen saves less than its compile time.
_MIN_SCREENED_SIZE, _MAX_SCREENED_RATE = 32, 0.45
_MAX_ALWAYS_CHAMBER = 48
_SCREENED_WORK = 12  # over n: a screened candidate's work, as a share of a transport step's


class SamplingPlan(NamedTuple):
    """How `method="auto"` draws.

    Attributes:
        method: "rejection", or a short chain for each draw: "transport" or "slice".
        exact: True for rejection alone.
        acceptance: Of the better envelope, whether or not the plan uses it.
        envelope: The better envelope: "hermite" or "chamber".
    """

    method: str
    exact: bool
    acceptance: float
    envelope: str


class Routes(NamedTuple):
    """`names[k]` is the method for σ from `switches[k − 1]` up to `switches[k]`."""

    names: tuple[str, ...]
    switches: tuple[float, ...] = ()
    is_screened: bool = False  # of the Hermite route; it changes the speed alone

    def get_method(self, sigma: float) -> str:
        return self.names[np.searchsorted(self.switches, sigma, side="right")]

    def truncate_above(self, sigma: float) -> Routes:
        """Drop the routes for larger σ, whose draws then come out as NaN."""
        count = 1 + int(np.searchsorted(self.switches, sigma))
        if count == len(self.names):
            return self
        return self._replace(names=(*self.names[:count], "none"), switches=self.switches[:count])


def _is_narrow(n: int, sigma: np.ndarray, beta: int) -> np.ndarray:
    """Where the chamber envelope accepts almost nothing, so its costly modes are not needed."""
    return (n > _MAX_ALWAYS_CHAMBER) & (beta * n * sigma**2 < MAX_COUPLING)


def _compute_log_acceptances(n: int, sigma: np.ndarray, beta: int) -> np.ndarray:
    chamber = np.full(len(sigma), -np.inf)
    wide = np.flatnonzero(~_is_narrow(n, sigma, beta))
    for part in np.array_split(wide, 1 + len(wide) * n * n // 2**20):
        if len(part):
            chamber[part] = compute_chamber_log_acceptance(n, sigma[part], beta)
    return np.stack([compute_hermite_log_acceptance(n, sigma, beta), chamber])


@cache
def tabulate_routes(n: int, beta: int, method: str, is_narrow: bool = False) -> Routes:
    if n == 1:
        return Routes(("hermite",))
    if method == "slice":
        return Routes(("slice",))
    sigmas = make_full_grid(n)
    sigmas = sigmas[_is_narrow(n, sigmas, beta)] if is_narrow else sigmas
    log_rates = _compute_log_acceptances(n, sigmas, beta)
    if method == "rejection":
        fallback, floor = np.array("impractical"), np.array(MIN_ACCEPTANCE)
    else:
        has_transport = beta * n * sigmas**2 < MAX_COUPLING
        fallback = np.where(has_transport, "transport", "slice")
        work = _SCREENED_WORK / n if n >= _MIN_SCREENED_SIZE else 1
        transport_floor = work / count_required_steps(
            n, sigmas, beta, np
        )  # the same work for a draw
        floor = np.where(has_transport, transport_floor, _MIN_ACCEPTANCE_AGAINST_SLICE)
    names = np.where(
        log_rates.max(0) > np.log(floor), np.take(ENVELOPES, log_rates.argmax(0)), fallback
    )
    changes = np.flatnonzero(names[1:] != names[:-1])
    switches = np.sqrt(sigmas[changes] * sigmas[changes + 1])
    return Routes(tuple(names[[0, *(changes + 1)]].tolist()), tuple(switches.tolist()))


def _tabulate_routes_up_to(n: int, sigma: float, beta: int, method: str) -> Routes:
    return tabulate_routes(n, beta, method, bool(_is_narrow(n, np.array(1.1 * sigma), beta)))


def select_routes(n: int, sigma: Tensor, beta: int, method: str) -> Routes:
    """The routes that a call must compile: all for a traced σ, and otherwise those it takes."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, got {method!r}.")
    if is_traced(sigma):
        return tabulate_routes(n, beta, method)._replace(is_screened=n >= _MIN_SCREENED_SIZE)
    values = np.ravel(sigma).astype(float) if np.size(sigma) else np.array([1e-3])
    routes = _tabulate_routes_up_to(n, values.max(), beta, method)
    indices = np.searchsorted(routes.switches, values, side="right")
    first, last = int(indices.min()), int(indices.max())
    names = routes.names[first : last + 1]
    if (
        "impractical" in names
        and (is_impractical := indices == first + names.index("impractical")).any()
    ):
        value = values[is_impractical][0]
        raise ValueError(
            f'method="rejection" is impractical at n = {n}, sigma = {value:.4g}: its acceptance '
            f'rate is {make_sampling_plan(n, value, beta).acceptance:.1e}. Use method="auto".'
        )
    is_screened = n >= _MIN_SCREENED_SIZE and "hermite" in names
    is_screened = is_screened and bool(
        values.max() > find_sigma_at_rate(n, beta, _MAX_SCREENED_RATE)
    )
    return Routes(names, routes.switches[first:last], is_screened)


def make_sampling_plan(n: int, sigma: float, beta: int) -> SamplingPlan:
    if n == 1:
        return SamplingPlan("rejection", True, 1.0, "hermite")
    route = _tabulate_routes_up_to(n, sigma, beta, "auto").get_method(sigma)
    # Beyond these limits the rates are constant to rounding, and the formulas cancel.
    log_rates = _compute_log_acceptances(n, np.clip(np.array([sigma]), 1e-6, 30), beta)[:, 0]
    is_exact = route in ENVELOPES
    best = ENVELOPES.index(route) if is_exact else int(log_rates.argmax())
    rate = float(np.exp(np.clip(log_rates[best], -700, 0)))
    return SamplingPlan("rejection" if is_exact else route, is_exact, rate, ENVELOPES[best])
