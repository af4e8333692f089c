"""Rule text, places in it, and messages that point at those places."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from unicodedata import combining, east_asian_width

from mlnood.display import printable
from mlnood.errors import RuleError
from mlnood.files import read_text
from mlnood.logic import limits

_MARGIN = 80  # characters shown on each side of a caret


def read_rules(path: Path) -> str:
    """A file's text, which is refused without being read whole if it is too large."""
    text = read_text(path, limits.FILE_BYTES + 1)
    _check_size(text, str(path))
    return text


def _check_size(text: str, name: str) -> None:
    if len(text) > limits.FILE_BYTES:
        raise RuleError(f"{name} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")


class Source:
    """A text and the name to call it by. A place in it is an offset into `text`."""

    def __init__(self, text: str, name: str = "<text>") -> None:
        if not isinstance(text, str):
            raise RuleError(f"expected the text of rules, not a {type(text).__name__}")
        _check_size(text, name)
        self.name = name
        self.text = "\n".join(text.splitlines())

    @classmethod
    def read(cls, path: Path) -> "Source":
        return cls(read_rules(path), str(path))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n"))]

    def line(self, at: int) -> int:
        return bisect_right(self._starts, at)

    def line_span(self, at: int) -> tuple[int, int]:
        """Where the line that holds `at` starts and ends."""
        line = self.line(at)
        return self._starts[line - 1], self._starts[line] - 1

    def where(self, at: int) -> str:
        return f"{self.name}:{self.line(at)}"

    def point(self, at: int, message: str) -> str:
        """`message` with its file, line and column, then that line and a caret."""
        start, end = self.line_span(at)
        before = printable(self.text[max(start, at - _MARGIN) : at].replace("\t", " "))
        after = printable(self.text[at : min(end, at + _MARGIN)])
        width = sum(2 if east_asian_width(c) in "WF" else 1 for c in before if not combining(c))
        place = f"{self.where(at)}:{at - start + 1}"
        return f"{place}: {printable(message)}\n    {before}{after}\n    {' ' * width}^"


class Mistake(RuleError):
    """One mistake at one place. Without a message, it only follows from an earlier one."""

    def __init__(self, source: Source, at: int, message: str = "") -> None:
        super().__init__(source, at, message)
        self.source, self.at, self.message = source, at, message

    def __str__(self) -> str:
        return self.source.point(self.at, self.message)


class Mistakes:
    """Collects mistakes, so that one run reports them all. `with mistakes:` catches one."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, int], Mistake] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Mistake) and error.message:
            self.found.setdefault((error.source.name, error.at), error)
            if len(self.found) > limits.ERRORS:
                self.report()
        return isinstance(error, Mistake)

    def reword(self, better: Callable[[Mistake], Mistake]) -> None:
        reworded = map(better, self.found.values())
        self.found = {(mistake.source.name, mistake.at): mistake for mistake in reworded}

    def report(self) -> None:
        if not self.found:
            return
        lines = [str(self.found[place]) for place in sorted(self.found)[: limits.ERRORS]]
        if len(self.found) > limits.ERRORS:
            lines.append(f"stopped after {limits.ERRORS} errors")
        raise RuleError("\n".join(lines)) from None
