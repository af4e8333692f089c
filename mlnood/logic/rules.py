"""`Rules`: declarations and weighted formulas, read once and then never changed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from mlnood.checks import check_choice
from mlnood.display import Records, Tabular, counted, listing
from mlnood.errors import RuleError, SettingError, did_you_mean
from mlnood.files import PathLike, shipped
from mlnood.logic import satisfy
from mlnood.logic import syntax as s
from mlnood.logic.assembly import Assembly
from mlnood.logic.budget import Budget, without_waiting
from mlnood.logic.formula import ForAll, head_and_body
from mlnood.logic.ground import Grounder
from mlnood.logic.parser import parse
from mlnood.logic.program import Grounding, Program
from mlnood.logic.reader import Reader, locate
from mlnood.logic.resolve import Resolver
from mlnood.logic.rule import Rule, Written
from mlnood.logic.source import Mistakes, Source
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import Concept, Domain, Number


class Rules(Tabular):
    """A sequence of `Rule`, in the file's order with templates expanded, and their declarations.

    >>> rules = Rules.parse("concept rain\\nconcept wet\\nrain -> wet @ 2")
    >>> rules[0].text, rules[0].weight
    ('rain -> wet', 2.0)
    """

    def __init__(self, vocabulary: Vocabulary, rules: Iterable[Rule]) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise SettingError("make rules with Rules.load(path) or Rules.parse(text)")
        self._vocabulary = vocabulary
        self._rules = tuple(rules)
        self._programs: dict[frozenset[str], Program] = {}

    @classmethod
    def parse(cls, text: str, *, includes: bool = True) -> "Rules":
        """Rules from text. Included files are found from the working folder, or else refused."""
        return cls.of(Source(text), Path() if includes else None)

    @classmethod
    def load(cls, path: PathLike) -> "Rules":
        """Rules from a file. `rules/NAME.rules`, if there is no such path, is a shipped file."""
        found = locate(path)
        source = Source.read(found)
        reader = Reader(Vocabulary(files=(found.resolve(),)))
        return cls(*reader.read(source, found.parent))._consistent()

    @classmethod
    def shipped(cls, name: str) -> "Rules":
        """One of the rule files that come with the package, such as "gtsrb"."""
        files = {path.stem: path for path in sorted(shipped("rules").glob("*.rules"))}
        check_choice("rule file", name, files)
        return cls.load(files[name])

    @classmethod
    def of(cls, source: Source, folder: Path | None) -> "Rules":
        """Rules from a named text, whose includes are found from `folder`."""
        return cls(*Reader().read(source, folder))._consistent()

    def _consistent(self) -> "Rules":
        if conflict := self.conflict():
            raise conflict[-1].error_here(conflict_message(conflict))
        return self

    @property
    def concepts(self) -> tuple[Concept, ...]:
        """In the order of their declarations, the given ones included."""
        return tuple(self._vocabulary.concepts.values())

    @property
    def numbers(self) -> tuple[Number, ...]:
        return tuple(self._vocabulary.numbers.values())

    @property
    def names(self) -> set[str]:
        """Of the concepts, the numbers and the definitions."""
        return set(self._vocabulary.names())

    @property
    def domains(self) -> tuple[Domain, ...]:
        return tuple(self._vocabulary.domains.values())

    @property
    def detections(self) -> Domain | None:
        """The domain of detections, if these are rules about scenes."""
        return self._vocabulary.detections

    def refuse_scenes(self) -> None:
        """For the calls that need a fixed number of objects."""
        if self.detections:
            raise RuleError(
                "this is not available for rules about detections. Those can be checked, fitted, "
                "scored, explained and discovered, and `objects` and `infer` find the real boxes"
            )

    @property
    def files(self) -> tuple[Path, ...]:
        """The file that these rules were loaded from, and those that it includes."""
        return self._vocabulary.files

    def concept(self, name: str) -> Concept:
        known = self._vocabulary.concepts
        if (key := str(name).casefold()) not in known:
            raise RuleError(f"the rules declare no concept '{name}'{did_you_mean(key, known)}")
        return known[key]

    def declared_at(self, name: str) -> str:
        """The "file:line" of a concept's or a number's declaration."""
        return self._vocabulary.places.get(name) or self._vocabulary.places[self.concept(name).name]

    def ground(self, masked: frozenset[str] = frozenset()) -> Program:
        """The compiled rules. Objects of the `masked` domains may be absent from an input."""
        masked = frozenset(masked)
        if masked not in self._programs:
            self.refuse_scenes()
            for name in masked:
                check_choice("domain", name, self._vocabulary.domains)
            if self.without_waiting() is not self:
                budget = Budget(self._vocabulary)
                for rule in self:
                    budget.admit(rule)
            assembly = Assembly.of(self._vocabulary, self._rules, self.grounder(masked))
            self._programs[masked] = assembly.program()
        return self._programs[masked]

    def without_waiting(self) -> "Rules":
        """All but the large rules, which are only grounded together with their evidence."""
        kept = without_waiting(self, self._vocabulary)
        return self if len(kept) == len(self) else Rules(self._vocabulary, kept)

    def grounder(self, masked: frozenset[str] = frozenset()) -> Grounder:
        self.refuse_scenes()
        return Grounder(self._vocabulary, masked)

    def query(self, text: str) -> Grounding:
        """One formula over the unmasked program's atoms. Free variables mean "for all"."""
        self.refuse_scenes()
        source, mistakes = Source(text, "<query>"), Mistakes()
        lines = parse(source, mistakes)
        mistakes.report()
        match lines:
            case [s.RuleLine(None, (), tree, None, None)]:
                formula = Resolver(self._vocabulary).rule(source, tree)
            case _:
                raise RuleError(f"a query is one formula, with no name or weight: {text[:80]!r}")
        variables, body = head_and_body(formula)
        rule = Rule(ForAll(body, *variables), written=Written(source, tree))
        Budget(self._vocabulary).admit(rule)
        grounder = Grounder(self._vocabulary)
        draft = rule.ground(grounder, -1)
        if not draft.scales and not any(concept.given for concept in self.concepts):
            return draft.groundings[0]
        grounded = list(self.without_waiting())
        return Assembly.of(self._vocabulary, grounded, grounder).query(rule, draft)

    def select(self, indices: Iterable[int]) -> "Rules":
        """These rules, in this order, with all of the declarations."""
        return Rules(self._vocabulary, [self._rules[index] for index in indices])

    def with_weights(self, weights: Any) -> "Rules":
        """The same rules with fixed weights. Infinity is hard, and None is left to learn."""
        given = weights.tolist() if hasattr(weights, "tolist") else weights
        if not isinstance(given, Iterable):
            raise SettingError(f"give a list with a weight for each rule, not {given!r}")
        given = list(given)
        if len(given) != len(self):
            raise SettingError(f"there are {len(self)} rules but {len(given)} weights")
        rules = []
        for rule, weight in zip(self, given, strict=True):
            if weight is None:
                rules.append(replace(rule, weight=None))
            elif hasattr(weight, "__float__") and weight > -math.inf:
                rules.append(replace(rule, weight=float(weight), prior=None))
            else:
                raise SettingError(f"the weight of '{rule.label}' cannot be {weight!r}")
        weighted = Rules(self._vocabulary, rules)
        weighted._programs = self._programs
        return weighted

    def extend(self, text: str) -> "Rules":
        """These rules, followed by those in `text`."""
        return self._followed_by_text(Source(text), Path())

    def include(self, path: PathLike) -> "Rules":
        """These rules, followed by those in a file, which may use their declarations."""
        found = locate(path)
        return self._followed_by_text(Source.read(found), found.parent)

    def merge(self, other: "Rules") -> "Rules":
        """These rules, followed by the others, with the declarations of both."""
        if not isinstance(other, Rules):
            raise SettingError("`merge` takes Rules; `extend` takes text, and `include` a path")
        vocabulary = self._vocabulary.copy()
        for source, line in other._vocabulary.declarations:
            vocabulary.declare(source, line)
        names = {rule.name: rule for rule in self if rule.name}
        for rule in other:
            if rule.name in names:
                place = names[rule.name].where
                raise rule.error_here(f"the rule at {place} is already named '{rule.name}'")
        return self._followed_by(vocabulary, [*self, *map(Rule.ungrounded, other)])

    def with_rules(self, rules: Iterable[Rule]) -> "Rules":
        """These declarations with other rules over them, such as `Rule(formula)`."""
        return Rules(self._vocabulary, rules)

    def without(self, names: Iterable[str]) -> "Rules":
        """Without the declarations of these concepts and numbers, which no rule may read."""
        return Rules(self._vocabulary.without(set(names)), map(Rule.ungrounded, self))

    def _followed_by_text(self, source: Source, folder: Path) -> "Rules":
        return self._followed_by(*Reader(self._vocabulary, self._rules).read(source, folder))

    def _followed_by(self, vocabulary: Vocabulary, rules: list[Rule]) -> "Rules":
        longer = Rules(vocabulary, rules)
        return longer._consistent() if any(rule.hard for rule in rules[len(self) :]) else longer

    def conflict(self) -> list[Rule]:
        """Hard rules that cannot all hold, none of them spare; empty if there are none."""
        hard = [rule for rule in self.without_waiting() if rule.hard]
        if not hard:
            return []
        assembly = Assembly.of(self._vocabulary, hard, Grounder(self._vocabulary))
        return [hard[position] for position in satisfy.conflict(assembly.by_rule())]

    def __len__(self) -> int:
        return len(self._rules)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    @overload
    def __getitem__(self, index: int) -> Rule: ...
    @overload
    def __getitem__(self, index: slice) -> "Rules": ...
    def __getitem__(self, index: int | slice) -> "Rule | Rules":
        if isinstance(index, slice):
            return Rules(self._vocabulary, self._rules[index])
        return self._rules[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        """A rule file that stands alone and parses to the same rules."""
        blocks = self._vocabulary.lines(), [str(rule) for rule in self]
        return "\n".join("".join(f"{line}\n" for line in block) for block in blocks if block)

    def records(self) -> Records:
        return [
            {
                "rule": f"{rule.name}: {rule.text}" if rule.name else rule.text,
                "weight": s.show_weight(rule.weight, rule.prior) or "to learn",
                "groundings": "by image" if self.detections else rule.grounding_count,
            }
            for rule in self
        ]

    def notes(self) -> list[str]:
        concepts, numbers = self.concepts, self.numbers
        modelled = [concept for concept in concepts if not concept.given]
        digits = sum(math.prod(c.shape) * math.log10(len(c.values)) for c in modelled)
        declared = _named(concepts, "concept")
        if self.detections:
            return [f"{counted(len(self), 'rule')} over detections with {declared}"]
        if numbers:
            quantities = self.without_waiting().ground().quantities
            digits += sum(math.log10(len(each.cuts) + 1) for each in quantities)
            declared += f" and {_named(numbers, 'number')}"
        worlds = f"{round(10**digits):,}" if digits < 9 else f"about 1e{digits:.0f}"
        return [f"{counted(len(self), 'rule')} over {declared}; worlds: {worlds}"]


def _named(declared: Sequence[Concept | Number], noun: str) -> str:
    names = f" ({listing(each.name for each in declared)})" if declared else ""
    return counted(len(declared), noun) + names


def conflict_message(rules: list[Rule]) -> str:
    if len(rules) == 1:
        return f"the hard rule '{rules[0].label}' can never hold"
    named = listing((f"'{rule.label}' ({rule.where})" for rule in rules), most=20)
    return f"these {len(rules)} hard rules cannot all hold: {named}"
