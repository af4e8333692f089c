"""Choosing a fusion rule from the parts' raw scores: the paper's, the default, or one that a few
known outliers have taught."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from mlnood.detector.fusion import Fusion, Hypothesis
from mlnood.detector.scene_rules import CompiledScenes
from mlnood.detector.scored import RULES, RawScores
from mlnood.detector.scorer import Parts
from mlnood.detector.supervised import Examples, below_chance, learn_hypothesis
from mlnood.detector.tails import GEV, Empirical, Scaled, Tail

NEW, COMBINATION = "something new", "an impossible combination"

_ABOVE_ANY_SURPRISAL = 1e6
# Under an impossible combination each network sees something that it knows. So that hypothesis
# loses this many nats for each nat of unfamiliarity, and as many again for being the rarer one.
_DISCOUNT = 2.0
# With known outliers, the default's hypotheses stay for other kinds, but count for this much less.
_UNSEEN_KINDS = -5.0


def fit_fusion(
    parts: Parts, method: str, inliers: RawScores, outliers: Mapping[str, RawScores]
) -> Fusion:
    tails = [
        _fit_tail(parts, method, name, scores)
        for name, scores in zip(parts.names, inliers.parts.numpy(), strict=True)
    ]
    strict = parts.has_rules and parts.reading == "strict"
    always_flag = _strict_penalty(parts) if strict else math.inf
    # Only a hard rule needs the veto, and it must outweigh even the strict reading's penalty.
    veto = _ABOVE_ANY_SURPRISAL * 2 * len(tails) if parts.has_hard_rules else 0.0
    plain_sum = Fusion(tails, [Hypothesis("the sum", [1.0] * len(tails))], veto, always_flag)
    if method == "paper" or strict:
        return plain_sum
    if not parts.bases and parts.reads_numbers:
        # The conflict tells how far numbers overshoot. A tail would drown that in its steps, since
        # the reading of exact numbers takes few values.
        return Fusion([Scaled()], [Hypothesis("the sum", [1.0], conflict=1.0)], veto)
    if len(tails) == 1 and not _doubts_boxes(parts):
        return plain_sum

    conflict = _ConflictScale(inliers.conflict.numpy())
    if len(tails) == 1:
        both = Hypothesis("the sum", [1.0], conflict=1.0)
        return Fusion(tails, [conflict.unstandardised(both)], veto)
    if not outliers:
        return Fusion(tails, _default_hypotheses(parts, conflict, set()), veto)

    def examples(raw: RawScores) -> Examples:
        surprisals = plain_sum.surprisals(raw.parts).numpy()
        return Examples(surprisals, conflict.standardised(raw.conflict.numpy()))

    usual = examples(inliers)
    known = {name: examples(raw) for name, raw in outliers.items()}
    dropped = below_chance(usual, known.values())
    hypotheses = [
        hypothesis._replace(offset=hypothesis.offset + _UNSEEN_KINDS)
        for hypothesis in _default_hypotheses(parts, conflict, dropped)
    ]
    for name, odd in known.items():
        learned = learn_hypothesis(f"like '{name}'", usual, odd, parts.has_rules, dropped)
        hypotheses.append(conflict.unstandardised(learned))
    return Fusion(tails, hypotheses, veto)


def _doubts_boxes(parts: Parts) -> bool:
    """Whether the rules' part sums the doubt about many boxes, so that it needs its conflict."""
    return isinstance(parts.compiled, CompiledScenes) and parts.reading == "expected"


def dropped_parts(parts: Parts, fusion: Fusion) -> list[str]:
    """The names of the parts that count under no hypothesis."""
    counts = (fusion.weights != 0).any(0).tolist()
    return [name for name, counted in zip(parts.names, counts, strict=True) if not counted]


class _ConflictScale:
    """Puts the rules' conflict on a scale that suits any number of rules.

    It stays in nats, counted from its usual level, unless in-distribution rows vary in it more than
    in a surprisal: as they do under many rules, or under rules that are often broken.
    """

    def __init__(self, conflict: np.ndarray) -> None:
        self.usual, high = np.quantile(conflict, [0.5, 0.9]).tolist()
        self.unit = max(1.0, (high - self.usual) / math.log(0.5 / 0.1))

    def standardised(self, conflict: np.ndarray) -> np.ndarray:
        return (conflict - self.usual) / self.unit

    def unstandardised(self, hypothesis: Hypothesis) -> Hypothesis:
        """For a hypothesis about the standardised conflict, the same one about the raw conflict."""
        weight = hypothesis.conflict / self.unit
        return hypothesis._replace(conflict=weight, offset=hypothesis.offset - weight * self.usual)


def _default_hypotheses(
    parts: Parts, conflict: _ConflictScale, dropped: set[int]
) -> list[Hypothesis]:
    kept = torch.ones(len(parts.names), dtype=torch.float64)
    kept[list(dropped)] = 0
    of_new = kept.clone()
    if parts.rates_every_output and kept[:-1].any():
        # Shown something new, networks fall back on common values, which base rates favour.
        of_new[-1] = 0
    hypotheses = [Hypothesis(NEW, (of_new / of_new.sum()).tolist())]
    if parts.has_rules and kept[-1]:
        judges = kept * torch.tensor(parts.judges_familiarity)
        weights = -_DISCOUNT * judges / judges.sum().clamp(min=1)
        weights[-1] = 1
        # With no base to judge it, a row is as unfamiliar as the average inlier: by 1 nat.
        offset = -_DISCOUNT if judges.any() else -2 * _DISCOUNT
        combination = Hypothesis(COMBINATION, weights.tolist(), conflict=1.0, offset=offset)
        hypotheses.append(conflict.unstandardised(combination))
    return hypotheses


def _strict_penalty(parts: Parts) -> float:
    """What a broken rule adds under the strict reading: more than the bases ever can."""
    return _ABOVE_ANY_SURPRISAL * len(parts.bases) if parts.bases else 1.0


def _fit_tail(parts: Parts, method: str, name: str, scores: np.ndarray) -> Tail:
    if name == RULES and parts.reading == "strict":
        return Scaled(_strict_penalty(parts))
    if name == RULES and method == "paper":
        return Scaled()
    known = scores[~np.isnan(scores)]
    if not len(known):
        return Scaled(0.0)
    return GEV.fit(known) if method == "paper" else Empirical.fit(known, bounded=name == RULES)
