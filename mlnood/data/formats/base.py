"""One data file, read in chunks of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlnood.data.layout import column_name, repeated_name_message
from mlnood.data.table import Table
from mlnood.errors import DataError, Error, FileError
from mlnood.files import not_utf8
from mlnood.memory import blocks

OPENING_LINES = 100  # the names of the columns are looked for among this many lines

# A file may expand to this many bytes, or to this many times its size, whichever is more.
ALLOWED_BYTES = 256 << 20
ALLOWED_EXPANSION = 200

# Given the names of some columns and a range of rows, returns those rows of each.
ColumnReader = Callable[[Sequence[str], range], list[Any]]


class DataFile:
    """A file whose header has been read.

    A format gives `read_header`. If that tells the number of rows, it also gives `new_reader`;
    otherwise it gives `chunks`.
    """

    format: str  # completes the sentence "it is not ..."
    rows: int | None = None  # unknown for text, short of reading it all
    uneven: Mapping[str, int | None] = {}  # the lengths of entries that are no columns
    lines: Sequence[int] | None = None  # on which a person sees each row, if that is known

    def __init__(self, path: Path, shown_path: str) -> None:
        self.path = path  # absolute
        self.shown_path = shown_path  # as the user gave it, for messages
        self.keys: dict[str, Any] = {}  # the file's own key for each case-folded name
        self.repeated_names: set[str] = set()
        self._size_and_time: tuple[int, int] | None = None  # when it was opened
        with self.reading():
            self.read_header()

    def read_header(self) -> None:
        """Call `add_column` for each column, and set `rows` if it is known."""
        raise NotImplementedError

    def new_reader(self) -> ColumnReader:
        """A reader for one pass, which is fastest when rows are asked for in order."""
        raise NotImplementedError

    def chunks(self, rows: int | None) -> Iterator["FileChunk"]:
        """Tables of at most `rows` rows; with None, one table of them all."""
        if not self.rows:
            return
        reader = self.new_reader()
        for block in blocks(self.rows, rows or self.rows):
            lines = None if self.lines is None else self.lines[block]
            yield FileChunk(self, reader, range(block.start, block.stop), lines)

    def parse(self, name: str, column: Any) -> Any:
        """A stored column in the form in which it is used, made once for each chunk."""
        return column

    def add_column(self, heading: Any, key: Any) -> None:
        name = column_name(heading)
        if name in self.keys:
            self.repeated_names.add(name)
        self.keys[name] = key

    def usable_names(self) -> list[str]:
        return [name for name in self.keys if name not in self.repeated_names]

    @property
    def likely_bytes(self) -> int:
        """Its size or, if it is compressed text, a guess at the size of that."""
        return self.path.stat().st_size

    def check_expansion(self, expanded_bytes: int) -> None:
        if expanded_bytes <= ALLOWED_BYTES:
            return
        stored_bytes = self.path.stat().st_size
        if expanded_bytes > ALLOWED_EXPANSION * stored_bytes:
            raise FileError(
                f"{self.shown_path} expands from {stored_bytes:,} to {expanded_bytes:,} bytes, "
                f"past the limit of {ALLOWED_EXPANSION} times its size; "
                "if it is genuine, save it uncompressed"
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn whatever the format's library raises into one message that names the file."""
        try:
            self._check_readable()
            yield
        except (Error, KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError):
            raise
        except UnicodeDecodeError as error:
            raise not_utf8(self.shown_path, error) from None
        except BaseException as error:  # a panic in a Rust library is no Exception
            cause = getattr(error, "strerror", None)
            if cause is None:
                first_line = str(error).strip().partition("\n")[0]
                detail = first_line[:200] or type(error).__name__
                cause = f"it is truncated, damaged or not {self.format} ({detail})"
            raise FileError(f"cannot read {self.shown_path}: {cause}") from error

    def _check_readable(self) -> None:
        status = self.path.stat()
        size_and_time = (status.st_size, status.st_mtime_ns)
        if self._size_and_time is None:
            self._size_and_time = size_and_time
        if size_and_time != self._size_and_time:
            raise FileError(f"{self.shown_path} has changed since it was opened; load it again")
        if not status.st_size:
            raise FileError(f"{self.shown_path} is empty")


class FileChunk(Table):
    """Consecutive rows of a file. Columns are read when they are first used."""

    def __init__(
        self, file: DataFile, reader: ColumnReader, span: range, lines: Any = None
    ) -> None:
        self.file = file
        self.column_names = file.keys
        self.rows = len(span)
        self.uneven = file.uneven
        self._reader = reader
        self._span = span
        self._lines = lines  # the line number of each row, if the file is text
        self._stored: dict[str, Any] = {}
        self._parsed: dict[str, Any] = {}

    def stored(self, names: Sequence[str]) -> list[Any]:
        for name in names:
            if name not in self.file.keys:
                raise self.error(f"it has no column '{name}', though other shards do")
            if name in self.file.repeated_names:
                raise self.error(repeated_name_message(name))
        unread = [name for name in names if name not in self._stored]
        if unread:
            self._stored.update(zip(unread, self._reader(unread, self._span), strict=True))
        return [self._stored[name] for name in names]

    def parsed(self, names: Sequence[str]) -> list[Any]:
        for name, column in zip(names, self.stored(names), strict=True):
            if name not in self._parsed:
                self._parsed[name] = self.file.parse(name, column)
        return [self._parsed[name] for name in names]

    def place(self, row: int) -> str:
        line = "" if self._lines is None else f" (line {self._lines[row]})"
        return f"{self.file.shown_path}, row {self._span[row]}{line}"

    def error(self, message: str) -> DataError:
        return DataError(f"{self.file.shown_path}: {message}")

    @property
    def rows_in_all(self) -> int:
        return self.file.rows or self.rows
