"""Read a text and the files that it includes into a vocabulary and compiled rules."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from mlnood.logic.templates import expand
from mlnood.logic.vocabulary import Vocabulary


def locate(path: PathLike, folder: Path = Path()) -> Path:
    """`path` from `folder`; failing that, the shipped file that `rules/NAME.rules` names."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected the path of a rule file, not a {type(path).__name__}")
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


class Reader:
    """Reads one text. What it has found stays here, since an editor needs it even after a mistake.

    The text adds to `vocabulary` and to the `earlier` rules, which themselves stay as they are.
    """

    def __init__(
        self,
        vocabulary: Vocabulary | None = None,
        earlier: Sequence[Rule] = (),
        *,
        open_file: Callable[[Path], Source] = Source.read,  # an editor has texts that are not saved
        parse: Callable[[Source, Mistakes], list[s.Statement]] = parse,
    ) -> None:
        self.vocabulary = vocabulary or Vocabulary()
        self.rules = list(earlier)
        self.examples: list[Example] = []
        self.statements: list[tuple[Source, s.Statement]] = []
        self.includes: list[tuple[Source, s.IncludeLine, Path]] = []
        self.mistakes = Mistakes()
        self._open_file, self._parse = open_file, parse
        self._files: set[Path] = set()  # that were included, or gave names

    @_collector_paused()
    def read(self, source: Source, folder: Path | None) -> tuple[Vocabulary, list[Rule]]:
        """Included files are looked for from `folder`; without one, `include` is refused."""
        first_new_rule = len(self.rules)
        self.statements += self._statements(source, folder, trail=(Path(source.name),))
        self._declare()
        self._resolve_rules()
        self.examples += resolve_examples(
            self.statements, self.vocabulary, self.rules, self.mistakes
        )
        if self.mistakes.found:
            known = {*self.vocabulary.names(), *self.vocabulary.constants}
            self.mistakes.reword(lambda mistake: unquoted_name(mistake, known))
        self.mistakes.report()
        self._ground(first_new_rule)
        return self.vocabulary, self.rules

    def _statements(
        self, source: Source, folder: Path | None, trail: tuple[Path, ...]
    ) -> Iterator[tuple[Source, s.Statement]]:
        """Statements in order, with those of an included file in its place, once."""
        name_files = NameFiles(source, folder, self._files)
        for line in self._parse(source, self.mistakes):
            if not isinstance(line, s.IncludeLine):
                yield source, name_files.filled_in(line, self.mistakes)
                continue
            try:
                path = _included(line.path, folder, trail)
                self.includes.append((source, line, path))
                if path.resolve() in self._files:
                    continue
                self._files.add(path.resolve())
                included = self._open_file(path)
            except FileError as error:
                with self.mistakes:
                    raise Mistake(source, line.at, str(error)) from None
                self.mistakes.report()  # or else every name from that file would be a further one
            yield from self._statements(included, path.parent, (*trail, path))

    def _declare(self) -> None:
        """Kind by kind, so that a name may be used above its declaration."""
        lines = [each for each in self.statements if not isinstance(each[1], s.RuleLine)]
        if not lines and not self._files:
            return
        vocabulary = self.vocabulary = self.vocabulary.copy()
        vocabulary.files += tuple(sorted(self._files))
        vocabulary.broken |= {line.name.text for _, line in lines if isinstance(line, s.BrokenLine)}
        concepts = s.ConceptLine, s.FlagsLine
        for kind in s.DomainLine, s.LookupLine, s.NumberLine, concepts, s.DefineLine:
            for source, line in lines:
                if isinstance(line, kind):
                    with self.mistakes:
                        vocabulary.declare(source, line)
        for name, (source, definition) in vocabulary.defines.items():
            with self.mistakes:
                try:
                    Resolver(vocabulary).definition(source, definition)
                except Mistake:
                    vocabulary.broken.add(name)
                    raise

    def _resolve_rules(self) -> None:
        vocabulary, budget = self.vocabulary, Budget(self.vocabulary)
        named = {rule.name: rule for rule in self.rules if rule.name}
        for source, line in self.statements:
            if not isinstance(line, s.RuleLine):
                continue
            with self.mistakes:
                for name, tree, to_come in expand(source, line, vocabulary, len(self.rules)):
                    formula = Resolver(vocabulary).rule(source, tree)
                    rule = Rule(formula, name, line.weight, line.prior, Written(source, tree))
                    if name and line.name and named.setdefault(name, rule) is not rule:
                        message = f"the rule at {named[name].where} is already named '{name}'"
                        raise Mistake(source, line.name.at, message)
                    budget.admit(rule, to_come, waits_for_evidence(rule, vocabulary))
                    self.rules.append(rule)

    def _ground(self, first: int) -> None:
        """Compile the rules from this index on, so that one past a limit is refused on loading."""
        vocabulary, grounder = self.vocabulary, Grounder(self.vocabulary)
        for index, rule in enumerate(self.rules[first:], first):
            with self.mistakes:
                if not waits_for_evidence(rule, vocabulary):
                    rule.ground(grounder, index)
            self.mistakes.report()  # at once, since a diagram that is too large is slow to refuse
        # The limits on thresholds are for all rules together.
        if vocabulary.numbers and not vocabulary.detections:
            Assembly.of(vocabulary, without_waiting(self.rules, vocabulary), grounder)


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
