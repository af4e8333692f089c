"""One data file, read in batches of rows. The formats are in `archives`, `frames` and `text`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlnood.data.layout import column_name
from mlnood.data.table import Table
from mlnood.errors import DataError, Error, FileError

Read = Callable[[Sequence[str], int, int], list[Any]]  # columns by name, from row to row


class Source:
    """A file whose header has been read. Subclasses give `open`, and `reader` or `batches`."""

    format: str
    rows: int | None = None  # unknown for text, short of reading it all
    uneven: Mapping[str, int] = {}

    def __init__(self, path: Path, shown: str) -> None:
        self.path, self.shown = path, shown
        self._stamp: tuple[int, int] | None = None
        self.keys: dict[str, Any] = {}  # the file's own key for each case-folded name
        self.repeated: set[str] = set()
        with self.reading():
            self.open()

    def open(self) -> None:
        raise NotImplementedError

    def reader(self) -> Read:
        """A new reader, which is fastest when rows are asked for in order."""
        raise NotImplementedError

    def batches(self, rows: int | None) -> Iterator["Batch"]:
        """Tables of at most `rows` rows; with None, one table of them all."""
        read, total = self.reader(), self.rows or 0
        rows = rows or max(total, 1)
        for start in range(0, total, rows):
            yield Batch(self, read, range(start, min(start + rows, total)))

    def convert(self, name: str, column: Any) -> Any:
        """A stored column in the form in which it is used, made once for each batch."""
        return column

    def name_columns(self, keys: Iterable[tuple[Any, Any]]) -> None:
        for name, key in keys:
            if column_name(name) in self.keys:
                self.repeated.add(column_name(name))
            self.keys[column_name(name)] = key

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn whatever the format's library raises into one message that names the file."""
        try:
            stat = self.path.stat()
            self._stamp = self._stamp or (stat.st_size, stat.st_mtime_ns)
            if self._stamp != (stat.st_size, stat.st_mtime_ns):
                raise FileError(f"{self.shown} has changed since it was opened; load it again")
            if not stat.st_size:
                raise FileError(f"{self.shown} is empty")
            yield
        except (Error, KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            cause = getattr(error, "strerror", None)
            if cause is None:
                detail = str(error).strip().partition("\n")[0][:200] or type(error).__name__
                cause = f"it is truncated, damaged or not {self.format} ({detail})"
            raise FileError(f"cannot read {self.shown}: {cause}") from error


class Batch(Table):
    """Consecutive rows of a file. Columns are read when they are first used."""

    def __init__(self, source: Source, read: Read, span: range, lines: Any = None) -> None:
        self.source, self._read, self._span, self._lines = source, read, span, lines
        self.rows, self._uneven = len(span), source.uneven
        self._stored: dict[str, Any] = {}
        self._converted: dict[str, Any] = {}
        self._columns = source.keys

    def stored(self, names: Sequence[str]) -> list[Any]:
        for name in names:
            if name not in self.source.keys:
                raise self._error(f"it has no column '{name}', though other shards do")
            if name in self.source.repeated:
                raise self._error(f"two columns are named '{name}', if case and spaces are ignored")
        if unread := [name for name in names if name not in self._stored]:
            columns = self._read(unread, self._span.start, self._span.stop)
            self._stored.update(zip(unread, columns, strict=True))
        return [self._stored[name] for name in names]

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        for name, column in zip(names, self.stored(names), strict=True):
            if name not in self._converted:
                self._converted[name] = self.source.convert(name, column)
        return [self._converted[name] for name in names]

    def place(self, row: int) -> str:
        line = "" if self._lines is None else f" (line {self._lines[row]})"
        return f"{self.source.shown}, row {self._span[row]}{line}"

    def _error(self, message: str) -> DataError:
        return DataError(f"{self.source.shown}: {message}")

    @property
    def _whole(self) -> int:
        return self.source.rows or self.rows
