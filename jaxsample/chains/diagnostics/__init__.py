"""Whether chains have converged, judged on every entry of their draws."""

from jaxsample.chains.diagnostics.convergence import Diagnosis, Entry, diagnose
from jaxsample.chains.diagnostics.statistics import (
    NUM_SUPERCHAINS,
    Statistics,
    ess,
    r_hat,
    statistics,
    tail_ess,
)

__all__ = [
    "NUM_SUPERCHAINS",
    "Diagnosis",
    "Entry",
    "Statistics",
    "diagnose",
    "ess",
    "r_hat",
    "statistics",
    "tail_ess",
]
