"""Writing scores and data sets, batch by batch. An output appears whole or not at all."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from json import dumps
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from mlnood.data.layout import column_name
from mlnood.data.lengths import length, uneven_message
from mlnood.data.table import Table
from mlnood.data.writing_arrays import (
    Batches,
    Columns,
    as_numpy,
    holds_objects,
    write_npz,
    write_safetensors,
)
from mlnood.display import listing, printable
from mlnood.errors import DataError, FileError, did_you_mean
from mlnood.files import PathLike, atomic
from mlnood.memory import MEDIUM, SMALL

if TYPE_CHECKING:
    import polars as pl

HELD_BYTES = 8 * MEDIUM  # of Parquet output that are kept in memory, at eight bytes to a number

_FORMULA_START = r"^(\s*[=+@-]|[\t\r])"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"

Writer = Callable[[IO[bytes], Batches], None]


def carried(table: Table, names: Sequence[str]) -> dict[str, Any]:
    """Columns to copy to an output, as they were stored: an id 007 in a CSV file stays 007."""
    return {name: _carried_column(table, name) for name in names}


def _carried_column(table: Table, given_name: str) -> Any:
    name = column_name(given_name)
    if name not in table.column_names:
        table.refuse_uneven(name)
        hint = did_you_mean(name, table)
        raise table.error(f"no column '{given_name}' to keep; found {listing(table)}{hint}")
    [column] = table.stored([name])
    return column


def write(path: PathLike | None, batches: Columns | Batches, *, json: bool = False) -> None:
    """Write one mapping of columns, or a stream of them, in the format that `path` ends in.

    With no path, print CSV, or with `json` a JSON list, once the last batch has succeeded.
    """
    batches = _with_same_columns([batches] if isinstance(batches, Mapping) else batches)
    if path is not None:
        _write_file(path, batches)
    elif json:
        _print(batches, _write_json, escape=_ascii_json)
    else:
        _print(batches, _write_csv, escape=printable)


def _with_same_columns(batches: Batches) -> Iterator[Columns]:
    """Each batch with its columns in the order of the first, since a header is written once."""
    names = None
    for number, batch in enumerate(batches):
        if not isinstance(batch, Mapping):
            raise DataError(f"a batch must be a mapping of columns, not {type(batch).__name__}")
        if names is None:
            names = list(batch)
        if set(batch) != set(names):
            raise DataError(
                f"cannot write batch {number}: it has the columns {listing(batch)}, "
                f"but the first has {listing(names)}"
            )
        yield {name: batch[name] for name in names}
    if names is None:
        raise DataError("there is nothing to write: no batch was given")


def _write_file(path: PathLike, batches: Batches) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise FileError(f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}")
    with atomic(path) as scratch, scratch.open("wb") as file:
        _WRITERS[suffix](file, batches)


def _print(batches: Batches, writer: Writer, escape: Callable[[str], str]) -> None:
    try:
        with TemporaryFile() as spool:
            writer(spool, batches)
            spool.seek(0)
            with TextIOWrapper(spool, encoding="utf-8", newline="") as text:
                while block := text.read(SMALL):
                    sys.stdout.write(escape(block))
    except BrokenPipeError:
        raise
    except (OSError, UnicodeError) as error:
        raise FileError(f"cannot write to standard output: {error}") from error


def _ascii_json(text: str) -> str:
    """The same JSON, with no character left that a terminal might obey."""
    if text.isascii():
        return text
    return re.sub(r"[^\0-~]+", lambda run: dumps(run[0]).strip('"'), text)


# Formats that polars writes


def _as_frames(batches: Batches, flatten: bool = False) -> Iterator["pl.DataFrame"]:
    """Each batch as a frame that can continue the first."""
    first_shapes = None
    for number, batch in enumerate(batches):
        _check_lengths(batch)
        frame = _as_frame(batch, flatten)
        shapes = {name: _cell_shape(dtype) for name, dtype in frame.schema.items()}
        first_shapes = first_shapes or shapes
        if shapes != first_shapes:
            changed = sorted({name for name, _ in shapes.items() ^ first_shapes.items()})
            raise DataError(
                f"cannot write batch {number}: its rows have another shape than those of the "
                f"first, in {listing(changed)}"
            )
        yield frame


def _cell_shape(dtype: "pl.DataType") -> tuple[int, ...]:
    """Of a column of arrays. Lists may have any length."""
    return getattr(dtype, "shape", ())


def _check_lengths(columns: Columns) -> None:
    lengths = {name: length(column) for name, column in columns.items()}
    if not lengths:
        raise DataError("there is nothing to write: the batch has no columns")
    first, rows = next(iter(lengths.items()))
    if rows is None:
        raise DataError(f"column '{first}' needs one entry for each row")
    for name, size in lengths.items():
        if size != rows:
            raise DataError(uneven_message(name, size, first, rows))


def _as_frame(columns: Columns, flatten: bool) -> "pl.DataFrame":
    """With `flatten`, each further axis adds a suffix to the name; without, cells are lists."""
    import polars as pl

    series = []
    for name, column in columns.items():
        if isinstance(column, list):
            column = pl.Series(column, strict=False)
        if isinstance(column, pl.Series) and not (flatten and column.dtype.is_nested()):
            series.append(column.alias(name))
        elif flatten:
            array = as_numpy(name, column)
            for index in np.ndindex(array.shape[1:]):
                flat_name = "_".join([name, *map(str, index)])
                series.append(_as_series(flat_name, array[:, *index]))
        else:
            series.append(_as_series(name, as_numpy(name, column)))
    return pl.DataFrame(series)


def _as_series(name: str, array: np.ndarray) -> "pl.Series":
    import polars as pl

    if array.dtype == np.float16:
        array = array.astype(np.float32)
    elif array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    values = array.tolist() if holds_objects(array) else array
    return pl.Series(name, values, strict=False)


def _write_csv(file: IO[bytes], batches: Batches, separator: str = ",") -> None:
    import polars as pl

    for number, frame in enumerate(_as_frames(batches, flatten=True)):
        names = _escape_formulas(pl.Series(frame.columns))
        columns = map(_escape_formulas, frame.get_columns())
        frame = pl.DataFrame(dict(zip(names, columns, strict=True)))
        file.write(frame.write_csv(include_header=number == 0, separator=separator).encode())


def _escape_formulas(column: "pl.Series") -> "pl.Series":
    """A spreadsheet runs a cell that starts with = + - or @, unless an apostrophe leads."""
    import polars as pl

    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column
    text = column.cast(pl.String)
    is_harmless = text.str.contains(_NUMBER).fill_null(True)
    escaped = text.str.replace(_FORMULA_START, "'$1")
    return text.zip_with(is_harmless, escaped)


def _write_json_lines(file: IO[bytes], batches: Batches) -> None:
    for frame in _as_frames(batches):
        file.write(frame.write_ndjson().encode())


def _write_json(file: IO[bytes], batches: Batches) -> None:
    file.write(b"[")
    separator = "\n"
    for frame in _as_frames(batches):
        if not frame.height:
            continue
        lines = frame.write_ndjson().rstrip("\n").replace("\n", ",\n")
        file.write((separator + lines).encode())
        separator = ",\n"
    file.write(b"\n]\n")


def _write_parquet(file: IO[bytes], batches: Batches) -> None:
    """Polars cannot append to a Parquet file, so what exceeds `HELD_BYTES` waits on disk."""
    import polars as pl

    with TemporaryDirectory(suffix=".partial", prefix=".", dir=Path(file.name).parent) as folder:
        parts: list[pl.LazyFrame] = []
        held: list[pl.DataFrame] = []
        held_bytes = 0.0
        for frame in _as_frames(batches):
            held.append(frame)
            held_bytes += frame.estimated_size()
            if held_bytes > HELD_BYTES:
                path = Path(folder, str(len(parts)))
                with _polars_errors():
                    spilled = pl.concat(held, how="vertical_relaxed").write_ipc(None)
                path.write_bytes(spilled.getvalue())
                parts.append(pl.scan_ipc(path, glob=False))
                held = []
                held_bytes = 0
        with _polars_errors():
            if held:
                parts.append(pl.concat(held, how="vertical_relaxed").lazy())
            # Scores hardly compress, so the quick codec costs little space.
            pl.concat(parts, how="vertical_relaxed").sink_parquet(file, compression="snappy")


@contextmanager
def _polars_errors() -> Iterator[None]:
    """Such as a full disk, or batches whose types have nothing in common."""
    import polars as pl

    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise OSError(str(error).partition("\n")[0]) from error  # `atomic` names the file


_WRITERS: dict[str, Writer] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, separator="\t"),
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json,
    ".npz": write_npz,
    ".safetensors": write_safetensors,
}
