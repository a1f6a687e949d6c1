"""Execution: dispatch to NumPy or XLA, precision, blocking and random streams."""
