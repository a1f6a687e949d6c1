"""Bridges to other packages. Each module imports its own optional dependency."""
