"""Textbook Bayesian models on PyMC: solved exactly, checked against MCMC, and compared.

Names are imported lazily, so the command line starts quickly and exact inference never imports PyMC.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmlppl._api import *  # noqa: F403

__version__ = "0.1.0"
_ESTIMATORS = ("BayesianClassifier", "BayesianRegressor")


def __getattr__(name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        if name in _ESTIMATORS:  # these import scikit-learn, which takes a second
            return getattr(import_module("mmlppl.presentation.estimators"), name)
        api = import_module("mmlppl._api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
        habits = import_module("mmlppl.inference.habits")
        raise AttributeError(habits.describe_missing_name("module 'mmlppl'", name, api.__all__))
    raise AttributeError(f"module 'mmlppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_ESTIMATORS, "__version__"]
