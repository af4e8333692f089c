"""What is written out before names are resolved: `each` templates, and quantifiers over flags."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.source import Mistake, Source
from mlnood.logic.vocabulary import Vocabulary, check_variables
from mlnood.schema import Value

_JOINS = {"forall": "and", "exists": "or", "count": "+", "sum": "+"}


class Instance(NamedTuple):
    name: str | None
    formula: s.Node
    to_come: int  # how many rules of the same template follow it


def expand(
    source: Source, line: s.RuleLine, vocabulary: Vocabulary, earlier: int
) -> Iterator[Instance]:
    """The rules that a line stands for. `earlier` counts those before it, for the limit."""
    check_variables(source, (binder.name for binder in line.each))
    ranges, copies = [], 1
    for binder in line.each:
        ranges.append(_values(source, binder, vocabulary))
        copies *= len(ranges[-1])
        if copies > limits.RULES:
            break
    if earlier + copies > limits.RULES:
        raise Mistake(source, line.at, f"this makes more rules than the limit of {limits.RULES:,}")
    if not line.each:
        yield Instance(line.name.text if line.name else None, line.formula, 0)
        return
    variables = [binder.name.text for binder in line.each]
    for done, values in enumerate(product(*ranges), 1):
        name = s.instance_name(line.name, values) if line.name else None
        formula = s.substitute(line.formula, dict(zip(variables, values, strict=True)))
        yield Instance(name, formula, copies - done)


def _values(source: Source, binder: s.Binder, vocabulary: Vocabulary) -> list[s.Name | s.Number]:
    variable, choices = binder
    if choices is None:
        advice = f"'each {variable.text} in CONCEPT:'"
        raise Mistake(source, variable.at, f"say what it ranges over, as in {advice}")
    if isinstance(choices, s.Listing) and not choices.open:
        numbers = [item for item in choices.items if isinstance(item, s.Number)]
        has_decimals = any(isinstance(number.value, float) for number in numbers)
        if has_decimals and len(numbers) == len(choices.items):  # thresholds, which no concept has
            return [*numbers]
    values: list[s.Name | s.Number] = []
    for value in vocabulary.choices(source, choices):
        if isinstance(value, int):
            values.append(s.Number(value, 0))
            continue
        # A letter from a list is quoted, or else a misspelt one would become a free variable.
        is_letter = bool(s.VARIABLE.fullmatch(value)) and value not in vocabulary.concepts
        values.append(s.Name(value, 0, quoted=is_letter and isinstance(choices, s.Listing)))
    return values


def over_flags(node: s.Quantified, binder: s.Binder, flags: tuple[Value, ...]) -> s.Node:
    """The same formula, with each flag in turn in the place of this binder's variable."""
    others = tuple(each for each in node.binders if each is not binder)
    body = node.body
    if others:
        body = node._replace(binders=others)
    elif node.condition:
        body = s.Chain(("*",), (node.condition, body), node.at)
    # The names are quoted, so that none is taken for a variable.
    names = [s.Name(str(flag), 0, quoted=True) for flag in flags]
    instances = tuple(s.substitute(body, {binder.name.text: name}) for name in names)
    if len(instances) == 1:
        return instances[0]
    return s.Chain((_JOINS[node.kind],) * (len(instances) - 1), instances, node.at)
