"""Estimators in scikit-learn's conventions."""

from bregmi.sklearn.keywords import *  # noqa: F403
from bregmi.sklearn.projection import *  # noqa: F403
