"""Saving and loading, in one versioned format with no pickle."""

from bregmi.storage.api import load, save

__all__ = ["load", "save"]
