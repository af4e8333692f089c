"""Read a text and the files that it includes into a vocabulary and compiled rules."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from mlnood.errors import FileError
from mlnood.files import PathLike, shipped
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.assembly import Assembly
from mlnood.logic.budget import Budget, waits_for_evidence, without_waiting
from mlnood.logic.examples import Example, resolve_examples
from mlnood.logic.ground import Grounder
from mlnood.logic.hints import unquoted_name
from mlnood.logic.name_files import NameFiles
from mlnood.logic.parser import parse
from mlnood.logic.resolve import Resolver
from mlnood.logic.rule import Rule, Written
from mlnood.logic.source import Mistake, Mistakes, Source
from mlnood.logic.vocabulary import Vocabulary, check_variables


def locate(path: PathLike, folder: Path = Path()) -> Path:
    """`path` from `folder`; failing that, the shipped file that `rules/NAME.rules` names."""
    local, ready = folder / path, shipped("rules") / Path(path).name
    is_shipped = Path(path).parent == Path("rules") and os.path.isfile(ready)  # noqa: PTH113
    return ready if is_shipped and not os.path.lexists(local) else local


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes many small objects that last; rescanning them took a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Reading:
    """What `read` has found so far, which an editor needs even if a mistake ends the reading."""

    def __init__(self, open_file: Callable[[Path], Source] = Source.read) -> None:
        self.open_file = open_file  # an editor has texts that are not saved yet
        self.parse: Callable[[Source, Mistakes], list[s.Statement]] = parse
        self.mistakes = Mistakes()
        self.includes: list[tuple[Source, s.IncludeLine, Path]] = []
        self.lines: list[tuple[Source, s.Statement]] = []
        self.vocabulary = Vocabulary()
        self.rules: list[Rule] = []
        self.examples: list[Example] = []


@_collector_paused()
def read(
    source: Source,
    folder: Path | None,
    vocabulary: Vocabulary,
    earlier: Sequence[Rule] = (),
    reading: Reading | None = None,
) -> tuple[Vocabulary, list[Rule]]:
    """Add what `source` says to `vocabulary` and `earlier`, which stay as they are.

    Included files are looked for from `folder`; without one, `include` is refused.
    """
    reading = reading or Reading()
    mistakes, lines, rules = reading.mistakes, reading.lines, reading.rules
    included: set[Path] = set()
    lines.extend(_statements(source, folder, reading, (Path(source.name),), included))
    if included or any(not isinstance(line, s.RuleLine) for _, line in lines):
        vocabulary = reading.vocabulary = vocabulary.copy()
        vocabulary.files += tuple(sorted(included))
        _declare(vocabulary, lines, mistakes)
    rules.extend(earlier)
    budget = Budget(vocabulary)
    names = {rule.name: rule for rule in earlier if rule.name}
    for origin, line in lines:
        if isinstance(line, s.RuleLine):
            with mistakes:
                for name, tree, to_come in _expand(origin, line, vocabulary, len(rules)):
                    formula = Resolver(vocabulary).rule(origin, tree)
                    rule = Rule(formula, name, line.weight, line.prior, Written(origin, tree))
                    if name and line.name and names.setdefault(name, rule) is not rule:
                        message = f"the rule at {names[name].where} is already named '{name}'"
                        raise Mistake(origin, line.name.at, message)
                    budget.admit(rule, to_come, waits_for_evidence(rule, vocabulary))
                    rules.append(rule)
    reading.examples.extend(resolve_examples(lines, vocabulary, rules, mistakes))
    if mistakes.found:
        known = {*vocabulary.names(), *vocabulary.constants}
        mistakes.reword(lambda mistake: unquoted_name(mistake, known))
    mistakes.report()
    grounder = Grounder(vocabulary)
    for index in range(len(earlier), len(rules)):
        with mistakes:
            if not waits_for_evidence(rules[index], vocabulary):
                rules[index].ground(grounder, index)
        mistakes.report()  # at once, since each diagram that is too large takes a while to refuse
    # The limits on thresholds are for all rules together.
    if vocabulary.numbers and not vocabulary.detections:
        Assembly.of(vocabulary, without_waiting(rules, vocabulary), grounder)
    return vocabulary, rules


def _statements(
    source: Source,
    folder: Path | None,
    reading: Reading,
    trail: tuple[Path, ...],
    seen: set[Path],
) -> Iterator[tuple[Source, s.Statement]]:
    """Statements in order, with those of an included file in its place, once."""
    mistakes, name_files = reading.mistakes, NameFiles(source, folder, seen)
    for line in reading.parse(source, mistakes):
        if not isinstance(line, s.IncludeLine):
            yield source, name_files.filled_in(line, mistakes)
            continue
        try:
            path = _included(line.path, folder, trail)
            reading.includes.append((source, line, path))
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            included = reading.open_file(path)
        except FileError as error:
            with mistakes:
                raise Mistake(source, line.at, str(error)) from None
            mistakes.report()  # or else every name from that file would be a further mistake
        yield from _statements(included, path.parent, reading, (*trail, path), seen)


def _included(name: str, folder: Path | None, trail: tuple[Path, ...]) -> Path:
    if folder is None:
        raise FileError("these rules must stand alone, and cannot include a file")
    path = locate(name, folder)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise FileError(f"cannot include {path}: there is no such file")
    if path.resolve() in [file.resolve() for file in trail]:
        raise FileError(f"these files form a cycle: {' includes '.join(map(str, [*trail, path]))}")
    if len(trail) > limits.INCLUDE_DEPTH:
        raise FileError(f"includes nest deeper than the limit of {limits.INCLUDE_DEPTH}")
    return path


def _declare(
    vocabulary: Vocabulary, lines: list[tuple[Source, s.Statement]], mistakes: Mistakes
) -> None:
    """Kind by kind, so that a name may be used above its declaration."""
    vocabulary.broken.update(line.name.text for _, line in lines if isinstance(line, s.BrokenLine))
    concepts = s.ConceptLine, s.FlagsLine
    for kind in s.DomainLine, s.LookupLine, s.NumberLine, concepts, s.DefineLine:
        for source, line in lines:
            if isinstance(line, kind):
                with mistakes:
                    vocabulary.declare(source, line)
    for name, (source, definition) in vocabulary.defines.items():
        with mistakes:
            try:
                Resolver(vocabulary).definition(source, definition)
            except Mistake:
                vocabulary.broken.add(name)
                raise


def _expand(
    source: Source, line: s.RuleLine, vocabulary: Vocabulary, earlier: int
) -> Iterator[tuple[str | None, s.Node, int]]:
    """The name and formula of each rule that a line stands for, and how many follow it."""
    check_variables(source, (binder.name for binder in line.each))
    ranges, copies = [], 1
    for variable, choices in line.each:
        if choices is None:
            advice = f"'each {variable.text} in CONCEPT:'"
            raise Mistake(source, variable.at, f"say what it ranges over, as in {advice}")
        ranges.append(_template_values(source, choices, vocabulary))
        if (copies := copies * len(ranges[-1])) > limits.RULES:
            break
    if earlier + copies > limits.RULES:
        raise Mistake(source, line.at, f"this makes more rules than the limit of {limits.RULES:,}")
    if not line.each:
        yield line.name.text if line.name else None, line.formula, 0
        return
    variables = [binder.name.text for binder in line.each]
    for done, values in enumerate(product(*ranges), 1):
        tree = s.substitute(line.formula, dict(zip(variables, values, strict=True)))
        yield s.instance_name(line.name, values) if line.name else None, tree, copies - done


def _template_values(
    source: Source, choices: s.Choices, vocabulary: Vocabulary
) -> list[s.Name | s.Number]:
    is_list = isinstance(choices, s.Listing)
    if isinstance(choices, s.Listing) and not choices.open:
        numbers = [item for item in choices.items if isinstance(item, s.Number)]
        has_decimals = any(isinstance(number.value, float) for number in numbers)
        if has_decimals and len(numbers) == len(choices.items):  # thresholds, which no concept has
            return [*numbers]
    # A letter from a list is quoted, or else a misspelt one would become a free variable.
    return [
        s.Number(value, 0)
        if isinstance(value, int)
        else s.Name(value, 0, quoted=is_list and _is_stray(value, vocabulary))
        for value in vocabulary.choices(source, choices)
    ]


def _is_stray(name: str, vocabulary: Vocabulary) -> bool:
    return bool(s.VARIABLE.fullmatch(name)) and name not in vocabulary.concepts
