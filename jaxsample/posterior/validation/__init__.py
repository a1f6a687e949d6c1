"""Checks that data is used as given: its dtypes, its indices and its integer arithmetic."""
