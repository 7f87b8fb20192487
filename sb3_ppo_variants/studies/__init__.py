"""Optuna studies whose winner is checked on fresh seeds."""
