"""The distribution of the log-eigenvalues: its density, its normalizer and its samplers."""
