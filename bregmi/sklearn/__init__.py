"""Estimators in scikit-learn's conventions."""

from bregmi.sklearn.keywords import KeywordGroups
from bregmi.sklearn.projection import InformationProjection
from bregmi.sklearn.regressor import InformationRegressor

__all__ = ["InformationProjection", "InformationRegressor", "KeywordGroups"]
