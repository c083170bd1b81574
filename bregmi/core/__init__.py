"""Numerical plumbing that every layer shares."""
