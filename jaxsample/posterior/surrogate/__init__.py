"""Batches, control variates, and the energy that they define."""
