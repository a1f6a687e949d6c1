"""Other published samplers, as settings of the one kernel. Further options go to `CsMALA`."""

from functools import cache
from typing import Any

import optax

from jaxsample._core.checks import check_scalar, is_traced
from jaxsample.posterior.kernels.csmala import CsMALA
from jaxsample.posterior.model.model import LossFn
from jaxsample.posterior.surrogate.batches import check_rho


def mala(loss_fn: LossFn, data: Any, *, rho: Any = 1.0, **options: Any) -> CsMALA:
    """Exact MALA. With `rho` < 1 the drift comes from a batch, and acceptance from all the data.

    Args:
        loss_fn, data, rho: As in `CsMALA`.
        **options: Those of `CsMALA`; `inverse_temperature` and `step_size` are needed.

    Returns:
        A `CsMALA`.

    Examples:
        >>> settings = {"inverse_temperature": 9, "step_size": 0.1}
        >>> js.posterior.mala(jnp.multiply, np.ones(9), rho=0.5, **settings).full_acceptance
        True
    """
    rho = check_rho(rho)
    has_batch = is_traced(rho) or rho < 1
    return CsMALA(loss_fn, data, rho=rho, zeta=0.0, full_acceptance=has_batch, **options)


def smala(
    loss_fn: LossFn,
    data: Any,
    *,
    inverse_temperature: Any,
    rho: Any,
    step_size: Any,
    **options: Any,
) -> CsMALA:
    """The uncorrected sMALA. λ and γ apply to its own risk, (1/nρ) Σ_{i∈B} lᵢ.

    Args:
        loss_fn, data, inverse_temperature, rho, step_size, **options: As in `CsMALA`.

    Returns:
        A `CsMALA`.

    Examples:
        >>> settings = {"inverse_temperature": 9, "rho": 0.5, "step_size": 0.1}
        >>> float(js.posterior.smala(jnp.multiply, np.ones(9), **settings).inverse_temperature)
        18.0
    """
    rho = check_rho(rho)
    temperature = check_scalar("inverse_temperature", inverse_temperature, above=0)
    # Langevin's s² = 2γ/λ is the same on either scale.
    return CsMALA(
        loss_fn,
        data,
        inverse_temperature=temperature / rho,
        rho=rho,
        zeta=0.0,
        step_size=check_scalar("step_size", step_size, above=0) / rho,
        **options,
    )


@cache  # one object for equal settings, so that they compile once
def adam_drift(learning_rate: float, b1: float, b2: float, keep_adapting: bool) -> Any:
    """A frozen first moment would be a constant push, so the exact form has none."""
    return optax.adam(learning_rate, b1 if keep_adapting else 0.0, b2)


def adam_mcmc(
    loss_fn: LossFn,
    data: Any,
    *,
    learning_rate: float,
    noise_scale: Any,
    stretch: Any = 1.0,
    inverse_temperature: Any = None,
    rho: Any = 1.0,
    zeta: Any = 0.0,
    b1: float = 0.99,
    b2: float = 0.99,
    keep_adapting: bool = False,
    **options: Any,
) -> CsMALA:
    """AdamMCMC (arXiv 2312.14027): θ′ ~ N(θ + u, noise_scale² I + stretch² uuᵀ), u Adam's update.

    The moments are learned in `run`'s warmup and then frozen, so the chain is exact at `rho` = 1.
    `keep_adapting=True` is the published form, with momentum `b1`, and it is biased.

    Args:
        loss_fn, data, noise_scale, stretch, inverse_temperature, rho, zeta: As in `CsMALA`.
        learning_rate, b1, b2: Adam's.
        keep_adapting: Whether the moments go on changing after warmup.
        **options: Further ones of `CsMALA`.

    Returns:
        A `CsMALA`.

    Examples:
        >>> settings = {"learning_rate": 0.1, "noise_scale": 0.2}
        >>> js.posterior.adam_mcmc(jnp.multiply, np.ones(9), **settings).learns_in_warmup
        True
    """
    rate = check_scalar("learning_rate", learning_rate, above=0)
    return CsMALA(
        loss_fn,
        data,
        inverse_temperature=inverse_temperature,
        rho=rho,
        zeta=zeta,
        step_size=rate,
        noise_scale=noise_scale,
        stretch=stretch,
        optimizer=adam_drift(rate, b1, b2, keep_adapting),
        keep_adapting=keep_adapting,
        **options,
    )
