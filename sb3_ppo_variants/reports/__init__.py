"""Curves, intervals and tables over many runs."""
