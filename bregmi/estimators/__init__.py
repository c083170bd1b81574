"""Estimators of information, each with its closed-form gradient; see docs/methods.md."""
