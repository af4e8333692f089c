"""Import the .mln files of Alchemy, Tuffy and pracmln as rules, and .db evidence as a data set."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlnood.errors import RuleError, SettingError
from mlnood.logic import syntax as s
from mlnood.logic.alchemy.evidence import Fact, data_set, facts_in
from mlnood.logic.alchemy.model import Model
from mlnood.logic.alchemy.parser import parse
from mlnood.logic.alchemy.query import read_query
from mlnood.logic.alchemy.translate import Translation
from mlnood.logic.rules import Rules
from mlnood.logic.source import Mistakes, Source


class Imported(NamedTuple):
    text: str  # of a .rules file
    rules: Rules
    data: dict[str, np.ndarray]  # empty without evidence


def convert(
    mln: Source,
    evidence: Sequence[Source] = (),
    *,
    query: Source | None = None,
    labels: Sequence[Source] = (),
    rows: str | None = None,
    learn: bool = False,
) -> Imported:
    """`labels` are the true answers, one file for each of `evidence`.

    With `rows`, each object of that type is one input. With `learn`, weights are left out.
    """
    if labels and len(labels) != len(evidence):
        raise SettingError("give one file of labels for each file of evidence, in the same order")
    model = Model()
    formulas = _read_model(model, mln)
    worlds, answers = _facts(model, evidence), _facts(model, labels)
    known = [fact for facts in worlds for fact in facts]
    asked = {fact.predicate.name for facts in answers for fact in facts}
    if query is not None:
        concepts = {predicate.name for predicate in model.predicates.values()}
        asked |= {pattern.concept for pattern in read_query(query, concepts)}
    unknown = {fact.predicate.name for fact in known if fact.truth is None}
    model.choose_open(asked, {fact.predicate.name for fact in known}, unknown)
    model.choose_input(rows)
    for facts, true_facts in zip(worlds, answers, strict=False):
        facts += map(Fact.as_label, true_facts)

    lines = [
        f"# {text} is written {name} here, since rules ignore case."
        for text, name in model.renamed().items()
    ]
    lines += [*model.declarations(), ""]
    mistakes = Mistakes()
    for line, is_fixed in formulas:
        with mistakes:
            weight = None if learn and not is_fixed else line.weight
            text = Translation(model, mln).rule(line.formula)
            lines.append(text if weight is None else f"{text} @ {s.show_weight(weight, None)}")
    mistakes.report()
    text = "\n".join(lines).strip() + "\n"
    rules = Rules.of(Source(text, f"{Path(mln.name).name} (converted)"), None)
    return Imported(text, rules, data_set(model, worlds) if worlds else {})


def _read_model(model: Model, mln: Source) -> list[tuple[s.RuleLine, bool]]:
    """Declare all to `model`. Each formula comes back, with whether its weight is never learned."""
    mistakes, formulas = Mistakes(), []
    for statement in parse(mln, mistakes):
        with mistakes:
            if line := model.statement(mln, statement):
                formulas.append((line, statement.fixed or line.weight == math.inf))
    mistakes.report()
    if not model.predicates:
        raise RuleError(f"{mln.name} declares no predicate, so it is no Markov logic model")
    model.declared = {kind: set(constants) for kind, constants in model.types.items()}
    return formulas


def _facts(model: Model, sources: Sequence[Source]) -> list[list[Fact]]:
    mistakes = Mistakes()
    worlds: list[list[Fact]] = [[] for _ in sources]
    for source, facts in zip(sources, worlds, strict=True):
        for statement in parse(source, mistakes):
            with mistakes:
                facts += facts_in(model, source, statement)
    mistakes.report()
    return worlds
