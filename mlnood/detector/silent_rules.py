"""Rules that the calibration rows keep, but that the likelihood leaves without a positive weight.

Breaking one would cost nothing, or make a row look more ordinary. It happens in two ways.

- Given facts or masks kept the rule in every row, as a dry summer keeps one about rain.
- The rows break it seldom, but worlds drawn at random would break it more seldom still. So it is
  with a rule about the most common of 200 countries, since the model has no base rates.
"""

from dataclasses import replace

import numpy as np

from mlnood.data import Table
from mlnood.logic import Rules
from mlnood.mln import MLN
from mlnood.schema import Concept, Number

_NO_WEIGHT = 1e-6  # what is left of 0 after a fit
_SELDOM = 0.1  # of the rows


def weigh_silent_rules(mln: MLN, table: Table) -> list[str]:
    """Give each the log-odds that a row keeps it, and return their labels. `mln` is just fitted."""
    result, rules = mln.fit_result, mln.rules
    assert result is not None
    weights, broken = np.array(result.weights), np.array(result.broken)
    is_open = np.array([rule.weight is None and rule.prior is None for rule in rules])
    is_silent = is_open & (weights < _NO_WEIGHT)

    conditions = _conditions(rules, table)
    reads_conditions = np.array([bool(rule.reads & conditions) for rule in rules])
    is_chosen = is_silent & (broken == 0) & reads_conditions

    is_seldom_broken = is_silent & (broken > 0) & (broken <= _SELDOM * result.rows)
    # Rules that many rows break between them are base rates, whose negative weights are meant.
    if broken[is_seldom_broken].sum() <= _SELDOM * result.rows:
        is_chosen |= is_seldom_broken

    if is_chosen.any():
        exceptions = broken[is_chosen]
        weights[is_chosen] = np.log((result.rows - exceptions + 1) / (exceptions + 1))
        mln.weights = weights
        mln.fit_result = replace(result, weights=weights.tolist())
    return [rule.label for rule, chosen in zip(rules, is_chosen, strict=True) if chosen]


def _conditions(rules: Rules, table: Table) -> set[str]:
    """The names that are given, or whose objects may be absent."""
    declared: list[Concept | Number] = [*rules.concepts, *rules.numbers]
    return {
        each.name
        for each in declared
        if each.given or any(f"{domain.name}_mask" in table for domain in each.domains)
    }
