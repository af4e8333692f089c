"""Example rows that an author writes beside the rules, and whether the rules treat them as said."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from mlnood.display import listing
from mlnood.errors import did_you_mean
from mlnood.logic import limits
from mlnood.logic import quantities as q
from mlnood.logic import syntax as s
from mlnood.logic.assembly import cell_name
from mlnood.logic.budget import waits_for_evidence
from mlnood.logic.ground import Grounder
from mlnood.logic.program import Grounding
from mlnood.logic.rule import Rule
from mlnood.logic.scope import outside
from mlnood.logic.source import Mistake, Mistakes, Source
from mlnood.logic.vocabulary import Vocabulary, value_of
from mlnood.schema import Concept, Number

Cell = tuple[str, int]  # a concept or a number, and the index of its objects


class Example(NamedTuple):
    source: Source
    line: s.ExampleLine
    rules: dict[int, Rule]  # by their indices; a template's name stands for several
    row: dict[Cell, int | Fraction]  # a number, or the index of a concept's value


def resolve_examples(
    lines: Iterable[tuple[Source, s.Statement]],
    vocabulary: Vocabulary,
    rules: Sequence[Rule],
    mistakes: Mistakes,
) -> Iterator[Example]:
    """The examples among `lines`. Those with a wrong name go to `mistakes`."""
    written = [(source, line) for source, line in lines if isinstance(line, s.ExampleLine)]
    named = rules_by_name(rules) if written else {}
    may_lack_rules = bool(mistakes.found)  # a rule with a mistake is not among `rules`
    for source, line in written:
        with mistakes:
            if vocabulary.detections:
                raise Mistake(source, line.at, "examples cannot describe scenes of detections")
            row = _row(source, line, vocabulary)
            if line.label in named or not may_lack_rules:
                yield Example(source, line, _tested(source, line, named, vocabulary), row)


def rules_by_name(rules: Iterable[Rule]) -> dict[str, dict[int, Rule]]:
    """Each named rule with its index, and under a template's name all of its rules."""
    single: dict[str, dict[int, Rule]] = {}
    templates: dict[str, dict[int, Rule]] = defaultdict(dict)
    for index, rule in enumerate(rules):
        if rule.name:
            single[rule.name] = {index: rule}
            templates[rule.name.partition("[")[0]][index] = rule
    return {**templates, **single}


def _tested(
    source: Source, line: s.ExampleLine, named: dict[str, dict[int, Rule]], vocabulary: Vocabulary
) -> dict[int, Rule]:
    if line.instance and line.label not in named and line.rule.text in named:
        known = listing(rule.name for rule in named[line.rule.text].values())
        raise Mistake(source, line.at, f"no rule is named '{line.label}'; there are: {known}")
    if line.label not in named:
        advice = f"name a rule by writing '{s.show(line.rule)}:' before it"
        hint = did_you_mean(line.rule.text, [name for name in named if "[" not in name])
        raise Mistake(source, line.at, f"unknown rule '{line.rule.text}'{hint or f'; {advice}'}")
    if any(waits_for_evidence(rule, vocabulary) for rule in named[line.label].values()):
        large = f"a rule with over {limits.EAGER_GROUNDINGS:,} groundings beside a given relation"
        raise Mistake(source, line.at, f"examples cannot test {large}")
    return named[line.label]


def _row(source: Source, line: s.ExampleLine, known: Vocabulary) -> dict[Cell, int | Fraction]:
    row: dict[Cell, int | Fraction] = {}
    for fact in line.facts:
        declared = _declared(source, fact.name, known)
        index = _cell_index(source, fact, declared, known)
        if (declared.name, index) in row:
            message = f"'{cell_name(declared, index)}' is listed twice in this example"
            raise Mistake(source, fact.name.at, message)
        row[declared.name, index] = _value(source, fact, declared)
    return row


def _declared(source: Source, name: s.Name, known: Vocabulary) -> Concept | Number:
    if declared := known.concepts.get(name.text) or known.numbers.get(name.text):
        return declared
    if known.declares(name.text):
        message = f"'{name.text}' is a definition; an example gives the values that it reads"
        raise Mistake(source, name.at, message)
    if name.text in [domain.mask.name for domain in known.domains.values()]:
        raise Mistake(source, name.at, "examples cannot have masks; every object is present")
    advice = "an example gives values to concepts and numbers"
    raise known.unknown(source, name, "name", [*known.concepts, *known.numbers], advice)


def _cell_index(source: Source, fact: s.Fact, declared: Concept | Number, known: Vocabulary) -> int:
    if len(fact.objects) != len(declared.domains):
        wanted = listing(domain.name for domain in declared.domains)
        takes = f"the arguments ({wanted})" if wanted else "no arguments"
        message = f"'{declared.name}' takes {takes}, but is given {len(fact.objects)}"
        raise Mistake(source, fact.name.at, message)
    index = 0
    for node, domain in zip(fact.objects, declared.domains, strict=True):
        item, positions = value_of(source, node), known.positions[domain.name]
        if item not in positions:
            raise Mistake(source, node.at, outside(item, f"an object of {domain.name}", positions))
        index = index * len(positions) + positions[item]
    return index


def _value(source: Source, fact: s.Fact, declared: Concept | Number) -> int | Fraction:
    name, node = declared.name, fact.value
    if isinstance(declared, Number):
        if not isinstance(node, s.Number):
            message = f"'{name}' is a number; give it one, as in '{s.quote(name)} = 1.5'"
            raise Mistake(source, fact.name.at, message)
        return Fraction(repr(node.value))  # as typed: 0.1 is one tenth
    if node is None:
        if declared.boolean:
            return int(not fact.negated)
        advice = f"give it a value, as in '{s.quote(name)} = {s.quote(declared.values[0])}'"
        raise Mistake(source, fact.name.at, f"'{name}' is not Boolean; {advice}")
    values = ("false", "true") if declared.boolean else declared.values
    value = value_of(source, node)
    if value not in values:
        raise Mistake(source, node.at, outside(value, f"a value of {name}", values))
    return values.index(value)


def failure(example: Example, vocabulary: Vocabulary) -> str | None:
    """What is wrong with an example's claim, if anything."""
    row, missing = _Row(example.row, vocabulary), None
    try:
        for index, rule in example.rules.items():
            for grounding, truths, needed in row.outcomes(rule, index):
                if truths == {False} and example.line.keeps:
                    broken = f"'{rule.label}'{show_binding(grounding)}"
                    return f"this row should keep {broken}, but breaks it"
                if truths == {False}:
                    return None
                if len(truths) > 1:
                    missing = missing or needed
    except limits.TooLarge as error:
        return f"this row {error}"
    if missing:
        return f"this row needs a value for {missing} to settle '{example.line.label}'"
    if example.line.keeps:
        return None
    return f"this row should break '{example.line.label}', but keeps it"


def show_binding(grounding: Grounding) -> str:
    pairs = ", ".join(f"{variable} = {s.quote(item)}" for variable, item in grounding.binding)
    return f" for {pairs}" if pairs else ""


class _Missing(Exception):
    """The row has no value for the cell that this names."""


class _Row:
    """Runs a row through decision diagrams. Where it has no value, every value is tried."""

    def __init__(self, cells: dict[Cell, int | Fraction], vocabulary: Vocabulary) -> None:
        self._cells, self._known = cells, vocabulary

    def outcomes(self, rule: Rule, index: int) -> Iterator[tuple[Grounding, set[bool], str]]:
        """Each grounding, the truth values that it can have, and a missing cell that it needs."""
        draft = rule.ground(Grounder(self._known), index)
        read = rule.reads & self._known.concepts.keys()
        first_atoms = sorted((self._known.first_atom[name], name) for name in read)
        for grounding in draft.groundings:
            states, needed = {grounding.diagram.start}, ""
            for atom, layer in zip(grounding.atoms, grounding.diagram.layers, strict=True):
                try:
                    if atom < 0:
                        value = self._interval(draft.scales[~atom])
                    else:
                        first, name = first_atoms[bisect(first_atoms, (atom + 1,)) - 1]
                        value = int(self._cell(name, atom - first))
                    states = {int(layer[state, value]) for state in states}
                except _Missing as missing:
                    targets = layer[list(states)]
                    if (targets != targets[:, :1]).any():
                        needed = str(missing)
                    states = set(targets.ravel().tolist())
            yield grounding, set(map(bool, states)), needed

    def _cell(self, name: str, index: int) -> int | Fraction:
        if (name, index) in self._cells:
            return self._cells[name, index]
        declared = self._known.concepts.get(name) or self._known.numbers[name]
        if isinstance(declared, Concept) and declared.boolean:
            return 0
        raise _Missing(cell_name(declared, index))

    def _interval(self, scale: q.Scale) -> int:
        """How many of the cuts the quantity lies above."""
        value = float(q.computed(scale.quantity, self._leaf))
        return sum(value > at if strict else value >= at for at, strict in scale.cuts)

    def _leaf(self, leaf: q.Leaf) -> q.Constant:
        value = self._cell(leaf.name, leaf.cell)
        return leaf.table[int(value)] if leaf.kind == "given" else value
