"""Tell when a neural network's input is out of distribution, and why.

Every score is higher for outliers. Names load on first use, so importing this costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlnood.errors import Error

if TYPE_CHECKING:
    from mlnood.bayes import posterior, shift_posterior
    from mlnood.data import detections, load
    from mlnood.detector import Detector
    from mlnood.logic import Rules
    from mlnood.metrics import evaluate
    from mlnood.mln import MLN
    from mlnood.search import discover
    from mlnood.testtime import OnlineRTL, refine, rtl, rtl_plus

_HOMES = {
    "Rules": "logic",
    "load": "data",
    "detections": "data",
    "evaluate": "metrics",
    "MLN": "mln",
    "rtl": "testtime",
    "rtl_plus": "testtime",
    "OnlineRTL": "testtime",
    "refine": "testtime",
    "Detector": "detector",
    "discover": "search",
    "posterior": "bayes",
    "shift_posterior": "bayes",
}
_PARTS = {*_HOMES.values(), "baselines", "nn", "report", "export", "sklearn"}

__all__ = [
    "MLN",
    "Detector",
    "Error",
    "OnlineRTL",
    "Rules",
    "detections",
    "discover",
    "evaluate",
    "load",
    "posterior",
    "refine",
    "rtl",
    "rtl_plus",
    "shift_posterior",
]


def __getattr__(name: str) -> Any:
    if name in _PARTS:
        return import_module(f"mlnood.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mlnood' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"mlnood.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
