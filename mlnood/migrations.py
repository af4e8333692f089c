"""The format of each kind of saved object, and the steps that bring older files up to it.

A step takes the state of one format and returns that of the next. It works on plain dictionaries
and tensors and calls nothing else in the package, so that later changes cannot alter what it does.
To change what a kind saves, append a step; `tests/released` holds the files that must still open.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

State = dict[str, Any]


def _detector_with_fusion_rule(old: State) -> State:
    """Format 1 always added up its surprisals, and did not say so."""
    fusion, calibration = old["fusion"], old["calibration"]
    reading, missing, method = fusion["settings"]
    layout, bases, mln, tails = (fusion[key] for key in ("layout", "bases", "mln", "tails"))
    target = None if layout["target"] is None else layout["concepts"][layout["target"]][0]
    plain = {"given": False, "open": False, "flags": None}
    concepts = [
        {"name": name, "values": values, "domains": domains} | plain
        for name, values, domains in layout["concepts"]
    ]
    is_strict = mln is not None and reading == "strict"
    learners = [name for name, base in bases if base["fitted"]]
    scores = calibration["scores"]
    return {
        "layout": layout | {"concepts": concepts, "spreads": [], "numbers": []},
        "bases": bases,
        "mln": mln,
        "reading": reading,
        "fusion": {
            "tails": tails,
            "hypotheses": [{"name": "the sum", "parts": [1.0] * len(tails)}],
            "veto": 0.0,
            "always_flag": tails[-1][1]["factor"] if is_strict else math.inf,
        },
        "ranks": calibration["ranks"],
        "calibration": {
            "raw": {
                "parts": calibration["raw"],
                "conflict": torch.zeros_like(scores),
                "forbidden": torch.zeros_like(scores, dtype=torch.bool),
            },
            "scores": scores,
            "features": calibration["features"],
            "held_out": [*learners, "rules"] if calibration["cross_fitted"] else ["rules"],
            "times_given": 1,
        },
        "seen": old["seen"],
        "notes": old["notes"],
        "columns": {},
        "settings": {"reading": reading, "target": target, "method": method, "missing": missing},
        "chooses_bases": False,
        "learns_weights": mln is not None and mln["fit"] is not None,
    }


def _scene_detector_with_parts(old: State) -> State:
    """An early form of format 2 held only a reading's ranks. Its scores stay that reading."""
    ranks, reading = old["ranks"], old["reading"]
    order = torch.randperm(len(ranks["scores"]), generator=torch.Generator().manual_seed(0))
    scores = ranks["scores"][order]  # in rising order they would look like one long run
    layout: State = {"concepts": [], "predicted": [], "target": None, "width": None, "head": None}
    fusion = {"settings": [reading, "error", "default"], "layout": layout, "bases": []}
    fusion |= {"mln": old["scenes"], "tails": [["Scaled", {"factor": 1.0}]]}
    calibration = {"raw": scores[None], "scores": scores, "ranks": ranks}
    calibration |= {"features": None, "cross_fitted": False}
    seen = torch.zeros(0, dtype=torch.int64)
    as_format_1 = {"fusion": fusion, "calibration": calibration, "seen": seen, "notes": []}
    return _detector_with_fusion_rule(as_format_1) | {"learns_weights": old["learns_weights"]}


def _posterior_with_groups(old: State) -> State:
    """Format 1 had no groups, and took a pseudo-likelihood as it came."""
    problems = list(old["problems"])
    if not old["exact"]:
        problems.append(
            "mlnood 0.1.0 left pseudo-likelihood's intervals too narrow, so run it again"
        )
    return old | {"groups": {}, "problems": problems}


def _network_with_pinned_models(old: State) -> State:
    """Format 1 knew a published model by its name alone, and read 16-bit pictures at full scale."""

    def pinned(state: State) -> State:
        weights = state["weights"]
        if weights is not None:
            weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        return {
            "checkpoint": state["name"],
            "precision": "float32",
            "fingerprint": state["fingerprint"],
            "weights": weights,
        }

    backbones = [
        [kind, pinned(state) if kind == "Pretrained" else state] for kind, state in old["backbones"]
    ]
    return old | {"backbones": backbones, "bits": 16, "measured_input": None}


# For each kind: the step from format 1 to 2, then from 2 to 3, and so on.
STEPS: dict[str, list[Callable[[State], State]]] = {
    "detector": [_detector_with_fusion_rule],
    "monitor": [],
    "posterior": [_posterior_with_groups],
    "concept network": [_network_with_pinned_models],
    "online RTL state": [],
}


def current_format(kind: str) -> int:
    return len(STEPS[kind]) + 1


def upgrade(kind: str, state: State, saved_format: int) -> State:
    """A state that was saved in an earlier format, as the current format would hold it."""
    if kind == "detector" and "scenes" in state:
        state = _scene_detector_with_parts(state)
    for step in STEPS[kind][saved_format - 1 :]:
        state = step(state)
    return state
