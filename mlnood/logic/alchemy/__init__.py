"""Import Alchemy's .mln files as rules, and its .db evidence as a data set."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlnood.logic import syntax as s
from mlnood.logic.alchemy.evidence import Fact, data_set, fact
from mlnood.logic.alchemy.model import Model
from mlnood.logic.alchemy.parser import parse
from mlnood.logic.alchemy.translate import Translation
from mlnood.logic.rules import Rules
from mlnood.logic.source import Mistakes, Source


class Imported(NamedTuple):
    text: str  # of a .rules file
    rules: Rules
    data: dict[str, np.ndarray]  # empty without evidence


def convert(
    mln: Source, evidence: Sequence[Source] = (), *, rows: str | None = None, learn: bool = False
) -> Imported:
    """With `rows`, each object of that type is one input. With `learn`, weights are left out."""
    model, mistakes = Model(), Mistakes()
    formulas = []
    for line in parse(mln, mistakes):
        with mistakes:
            if formula := model.statement(mln, line):
                formulas.append(formula)
    mistakes.report()
    model.declared = {kind: set(constants) for kind, constants in model.types.items()}
    worlds: list[list[Fact]] = [[] for _ in evidence]
    for source, facts in zip(evidence, worlds, strict=True):
        for line in parse(source, mistakes):
            with mistakes:
                facts.append(fact(model, source, line))
    mistakes.report()
    model.choose_input(rows)
    lines = [*model.declarations(), ""]
    for line in formulas:
        with mistakes:
            weight = None if learn and line.weight != math.inf else line.weight
            text = Translation(model, mln).rule(line.formula)
            lines.append(text if weight is None else f"{text} @ {s.show_weight(weight, None)}")
    mistakes.report()
    text = "\n".join(lines).strip() + "\n"
    rules = Rules.of(Source(text, f"{Path(mln.name).name} (converted)"), None)
    return Imported(text, rules, data_set(model, worlds) if worlds else {})
