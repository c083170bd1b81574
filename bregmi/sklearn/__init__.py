"""Estimators in scikit-learn's conventions."""

from bregmi.sklearn.keywords import KeywordGroups
from bregmi.sklearn.projection import InformationProjection

__all__ = ["InformationProjection", "KeywordGroups"]
