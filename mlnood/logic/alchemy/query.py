"""Queries as Alchemy and Tuffy write them: predicates, or atoms with variables and constants."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlnood.display import counted
from mlnood.errors import RuleError, did_you_mean
from mlnood.logic import syntax as s
from mlnood.logic.alchemy.model import is_variable
from mlnood.logic.alchemy.parser import parse
from mlnood.logic.source import Mistake, Mistakes, Source
from mlnood.logic.vocabulary import value_of
from mlnood.schema import Concept, Value


class Pattern(NamedTuple):
    """Some of a concept's atoms, such as `Friends(Bob, y)`. With no arguments, all of them."""

    concept: str
    arguments: tuple[s.Name | s.Number, ...]
    source: Source
    at: int

    def cells(self, concept: Concept) -> np.ndarray:
        """Which of the concept's atoms and values it names, (*shape, values).

        A last argument after the objects is the value, as in `Hat(x, Red)`.
        """
        axes = [domain.objects for domain in concept.domains]
        named = np.ones((*concept.shape, len(concept.values)), bool)
        if concept.boolean:
            named[..., 0] = False
        else:
            axes.append(concept.values)
        if self.arguments and not len(concept.domains) <= len(self.arguments) <= len(axes):
            message = f"'{self.concept}' takes {counted(len(concept.domains), 'argument')}"
            raise Mistake(self.source, self.at, message)
        grid = np.ix_(*map(range, named.shape))
        bound: dict[Value, np.ndarray] = {}
        for node, axis, positions in zip(self.arguments, axes, grid, strict=False):
            folded = node._replace(text=node.text.casefold()) if isinstance(node, s.Name) else node
            value = value_of(self.source, folded)
            # Rules ignore case, so a word in small letters is a constant if the axis has it.
            is_letter = s.VARIABLE.fullmatch(str(value))
            if is_variable(node) and (is_letter or value not in axis):
                named &= positions == bound.setdefault(value, positions)
            elif value in axis:
                named &= positions == axis.index(value)
            else:
                hint = did_you_mean(str(value), map(str, axis))
                raise Mistake(self.source, node.at, f"'{value}' cannot stand here{hint}")
        return named


def query_source(given: str) -> Source:
    """What a user typed: the name of a file, or the query itself with commas between its lines."""
    if given.lower().endswith(".db") or os.path.isfile(given):  # noqa: PTH113 (it may be too long)
        return Source.read(Path(given))
    return Source(re.sub(r",(?![^(]*\))", "\n", given), "<query>")


def read_query(source: Source, concepts: Collection[str]) -> list[Pattern]:
    mistakes, patterns = Mistakes(), []
    for line, *_ in parse(source, mistakes):
        with mistakes:
            patterns.append(_pattern(source, line, concepts))
    mistakes.report()
    if not patterns:
        raise RuleError(f"{source.name} asks for nothing")
    return patterns


def _pattern(source: Source, line: s.DomainLine | s.RuleLine, concepts: Collection[str]) -> Pattern:
    complaint = "a line of a query is a predicate or one atom, such as Cancer(x)"
    if isinstance(line, s.DomainLine):
        raise Mistake(source, line.name.at, complaint)
    atom = line.formula
    name = atom.name if isinstance(atom, s.Call) else atom
    arguments = tuple(node for node in s.children(atom) if isinstance(node, s.Name | s.Number))
    if line.weight is not None or not isinstance(name, s.Name) or arguments != s.children(atom):
        raise Mistake(source, line.at, complaint)
    concept = name.text.casefold()
    if concept not in concepts:
        hint = did_you_mean(concept, concepts)
        raise Mistake(source, name.at, f"'{name.text}' is not declared{hint}")
    return Pattern(concept, arguments, source, name.at)
