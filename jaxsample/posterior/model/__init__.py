"""What the user brings: a loss, a prior and data."""
