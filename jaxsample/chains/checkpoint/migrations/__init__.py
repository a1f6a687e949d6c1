"""All knowledge of earlier checkpoint formats. A resumed run's next save has the current format.

Format 2 added a fingerprint of the model, a list of files for each part, and a digest that does
not depend on sharding. A format 1 run that was resumed then kept its old digests and tuning.
Format 3 adds constrained draws and dict keys that are not strings, and has another warmup state.
"""
