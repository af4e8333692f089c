"""Base detectors: the ordinary outlier scores that rules are fused with.

Give `Detector` one by name, or as an object to change its settings: `base=["energy", KNN(k=5)]`.
Each also works alone: `ViM().fit(train, head=head).score(test)`.
"""

from collections.abc import Mapping
from typing import Any

from mlnood.baselines.base import Base
from mlnood.baselines.classic import GMM, LOF, IsolationForest
from mlnood.baselines.features import DICE, KNN, SHE, ReAct, ViM
from mlnood.baselines.gaussian import Joint, Mahalanobis, Pattern, Profile, UnitMahalanobis
from mlnood.baselines.layout import Layout, Needs
from mlnood.baselines.live import Live
from mlnood.baselines.logits import KL, MSP, ODIN, Energy, Ensemble, Entropy, GradNorm, MaxLogit
from mlnood.baselines.own import Column, Own
from mlnood.baselines.tables import Neighbours
from mlnood.baselines.views import Views
from mlnood.errors import SettingError

_KINDS: tuple[type[Base], ...] = (
    *(MSP, Ensemble, ODIN, Energy, MaxLogit, Entropy, KL, GradNorm),
    *(Mahalanobis, UnitMahalanobis, ViM, SHE, DICE, ReAct, KNN, IsolationForest, LOF, GMM),
    *(Pattern, Joint, Profile, Neighbours),
)
BASES = {kind.name: kind for kind in _KINDS}

__all__ = [
    "BASES",
    "DICE",
    "GMM",
    "KL",
    "KNN",
    "LOF",
    "MSP",
    "ODIN",
    "SHE",
    "Base",
    "Column",
    "Energy",
    "Ensemble",
    "Entropy",
    "GradNorm",
    "IsolationForest",
    "Joint",
    "Layout",
    "Live",
    "Mahalanobis",
    "MaxLogit",
    "Needs",
    "Neighbours",
    "Own",
    "Pattern",
    "Profile",
    "ReAct",
    "UnitMahalanobis",
    "ViM",
    "Views",
    "from_state",
    "resolve",
]


def resolve(given: Any) -> dict[str, Base]:
    """Detectors by label, from one of them, a list, or a mapping from labels to them."""
    if isinstance(given, Mapping):
        return {str(label): _one(item, str(label)) for label, item in given.items()}
    bases: dict[str, Base] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        base = _one(item, getattr(item, "__name__", type(item).__name__).strip("<>").casefold())
        label = base.column if isinstance(base, Column) else getattr(base, "label", base.name)
        if label in bases:
            raise SettingError(f"two bases are called '{label}'; name them in a dictionary")
        bases[label] = base
    return bases


def _one(item: Any, label: str) -> Base:
    if isinstance(item, str):
        name = item.strip().casefold()
        spellings = {known.replace("_", ""): kind for known, kind in BASES.items()}
        kind = spellings.get(name.replace("-", "").replace("_", ""))
        return kind() if kind else Column(name)
    if isinstance(item, type):
        item = item()
    return item if type(item) in (Column, Own, *BASES.values()) else Own(label, item)


def from_state(state: dict[str, Any]) -> Base:
    return (Column if state["name"] == Column.name else BASES[state["name"]]).from_state(state)
