"""The jumps between modes in a checkpoint. The stored names are part of the format."""

from jaxsample.chains.checkpoint import Arrays
from jaxsample.chains.checkpoint.formats import read_fields, write_fields
from jaxsample.posterior.kernels.jumps import ModeJumps

_STORED_NAMES = {
    "log_weights": "modes_log_weights",
    "means": "modes_means",
    "factors": "modes_factors",
    "whiteners": "modes_whiteners",
    "log_volumes": "modes_log_volumes",
    "step_sizes": "modes_step_sizes",
    "mode_indices": "modes_indices",
    "is_exhaustive": "modes_is_exhaustive",
}


def serialize_modes(modes: ModeJumps | None) -> Arrays:
    return write_fields(modes, _STORED_NAMES) if modes else {}


def deserialize_modes(saved: Arrays) -> ModeJumps | None:
    fields = read_fields(saved, _STORED_NAMES)
    return ModeJumps(**fields) if fields else None
