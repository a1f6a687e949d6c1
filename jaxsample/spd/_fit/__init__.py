"""The steps that the fits and the mixtures share."""
