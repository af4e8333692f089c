"""The conflict of rules that describe whole rows, as a search without outliers finds them.

Every row breaks many of their base rates and associations, by amounts that vary more than a broken
bound costs. So the reading keeps all rules, but the conflict weighs each by its *firmness*: how
seldom ordinary rows break it.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mlnood.baselines import Base
from mlnood.data import Evidence
from mlnood.detector.scored import RawScores
from mlnood.detector.scorer import SURE, Parts
from mlnood.memory import SAMPLE, rows_at_once
from mlnood.mln import MLN, CompiledRules

_SELDOM = 1e-3  # the share of exceptions at which a rule's firmness is halved


def firmness_of(mln: MLN, kept: int, true: Sequence[int], rows: Evidence) -> Tensor:
    """The first `kept` rules have their weights, and most of the others none.

    The `true` ones, and those against values that no row has, have the surprisal of breaking them.
    That fades as exceptions become common, or hundreds of rules would drown a broken bound again.
    """
    weights = mln.weights.numpy()
    rows = rows.sample(rows_at_once(len(weights), SAMPLE))
    broken = (mln.compiled.violations(rows, "hard", weights) > 0.5).sum(0).numpy()
    exceptions = {place: broken[place] for place in true}
    for place, rule in enumerate(mln.rules):
        if not broken[place] and len(rule.reads) == 1 and rule.reads <= rows.outputs.keys():
            # New values turn up about as often as values that were seen once (Good and Turing).
            values = rows.outputs[min(rule.reads)].values()
            exceptions[place] = int((values.flatten().bincount() == 1).sum())
    firmness = np.zeros(len(weights))
    for place, count in exceptions.items():
        share = count / rows.rows
        firmness[place] = math.log((rows.rows + 1) / (count + 0.5)) / (1 + share / _SELDOM)
    firmness[:kept] = weights[:kept]
    return torch.from_numpy(firmness)


class FirmParts(Parts):
    """The same parts, whose conflict comes from the rules' firmness in place of their weights."""

    def __init__(self, parts: Parts, firmness: Tensor) -> None:
        assert isinstance(parts.compiled, CompiledRules)
        rules = parts.compiled.rules
        super().__init__(
            parts.layout, parts.named_bases, parts.compiled, parts.weights, parts.reading
        )
        self.firmness = firmness.view(len(rules)).numpy()
        self.firm_rules = CompiledRules(rules)  # each keeps only its last weights at hand

    def with_bases(self, bases: Mapping[str, Base]) -> Parts:
        return FirmParts(super().with_bases(bases), torch.from_numpy(self.firmness))

    def forward(self, evidence: Evidence, with_conflict: bool = True) -> RawScores:
        raw = super().forward(evidence, with_conflict=False)
        if not with_conflict:
            return raw
        with self._without_gradients():
            _, conflict, hard_broken = self.firm_rules.score_with_conflict(
                evidence, self.firmness, "expected", self.layout.spreads
            ).unbind()
        return RawScores(raw.parts, conflict, hard_broken >= SURE)
