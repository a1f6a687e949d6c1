"""Results that version 0.1.0 pickled refer to these classes under this module's name."""

from jaxsample.chains.diagnostics.convergence import Diagnosis, Entry

__all__ = ["Diagnosis", "Entry"]
