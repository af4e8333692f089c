"""Writing scores and data sets, batch by batch. An output appears whole or not at all."""

import math
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from io import TextIOWrapper
from json import dumps
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
import torch
from numpy.lib import format as npy

from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array
from mlnood.data.layout import column_name
from mlnood.data.table import Table
from mlnood.display import listing, printable
from mlnood.errors import DataError, FileError, did_you_mean
from mlnood.files import PathLike, atomic
from mlnood.memory import MEDIUM, SMALL

if TYPE_CHECKING:
    import polars as pl

HELD_BYTES = 8 * MEDIUM  # of Parquet output that are kept in memory, at eight bytes to a number

_FORMULA_START = r"^(\s*[=+@-]|[\t\r])"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"

Columns = Mapping[str, Any]
Batches = Iterable[Columns]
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
    is_polars_text = str(getattr(column, "dtype", "")) == "String"
    if is_polars_text:
        bad_rows = column.str.contains("\N{REPLACEMENT CHARACTER}", literal=True).arg_true()
        if len(bad_rows):
            place = table.place(bad_rows[0])
            raise DataError(f"{place}, column '{given_name}': the text is not UTF-8")
    return column


def write(path: PathLike | None, batches: Columns | Batches, *, json: bool = False) -> None:
    """Write one mapping of columns, or a stream of them, in the format that `path` ends in.

    With no path, print CSV, or with `json` a JSON list, once the last batch has succeeded.
    """
    if isinstance(batches, Mapping):
        batches = [batches]
    if path is not None:
        _write_file(path, batches)
    elif json:
        _print(batches, _write_json, escape=_ascii_json)
    else:
        _print(batches, _write_csv, escape=printable)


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


def _as_numpy(name: str, column: Any) -> np.ndarray:
    try:
        array = as_array(column)
    except ArrayError as error:
        raise DataError(f"cannot write column '{name}': {error}") from None
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == torch.bfloat16:  # which NumPy lacks
        array = array.float()
    return array.numpy(force=True)


# Formats that polars writes


def _as_frame(columns: Columns, flatten: bool = False) -> "pl.DataFrame":
    """With `flatten`, each further axis adds a suffix to the name; without, cells are lists."""
    import polars as pl

    series = []
    for name, column in columns.items():
        if isinstance(column, list):
            column = pl.Series(column, strict=False)
        if isinstance(column, pl.Series) and not (flatten and column.dtype.is_nested()):
            series.append(column.alias(name))
        elif flatten:
            array = _as_numpy(name, column)
            for index in np.ndindex(array.shape[1:]):
                flat_name = "_".join([name, *map(str, index)])
                series.append(_as_series(flat_name, array[:, *index]))
        else:
            series.append(_as_series(name, _as_numpy(name, column)))
    return pl.DataFrame(series)


def _as_series(name: str, array: np.ndarray) -> "pl.Series":
    import polars as pl

    if array.dtype == np.float16:
        array = array.astype(np.float32)
    elif array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    values = array.tolist() if _holds_objects(array) else array
    return pl.Series(name, values, strict=False)


def _holds_objects(array: np.ndarray) -> bool:
    """Whether its cells are Python objects or strings of any length, which have no fixed size."""
    return array.dtype.kind in "OT"


def _write_csv(file: IO[bytes], batches: Batches, separator: str = ",") -> None:
    import polars as pl

    for number, batch in enumerate(batches):
        frame = _as_frame(batch, flatten=True)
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
    for batch in batches:
        file.write(_as_frame(batch).write_ndjson().encode())


def _write_json(file: IO[bytes], batches: Batches) -> None:
    file.write(b"[")
    separator = "\n"
    for batch in batches:
        lines = _as_frame(batch).write_ndjson().rstrip("\n").replace("\n", ",\n")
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
        for frame in map(_as_frame, batches):
            held.append(frame)
            held_bytes += frame.estimated_size()
            if held_bytes > HELD_BYTES:
                path = Path(folder, str(len(parts)))
                path.write_bytes(pl.concat(held, how="vertical_relaxed").write_ipc(None).getvalue())
                parts.append(pl.scan_ipc(path, glob=False))
                held = []
                held_bytes = 0
        if held:
            parts.append(pl.concat(held, how="vertical_relaxed").lazy())
        try:
            # Scores hardly compress, so the quick codec costs little space.
            pl.concat(parts, how="vertical_relaxed").sink_parquet(file, compression="snappy")
        except pl.exceptions.PolarsError as error:  # a full disk, among others
            raise OSError(str(error).partition("\n")[0]) from error


# Archives of arrays


def _as_fixed_size(name: str, column: Any) -> np.ndarray:
    """Text and dates become a string array, since an array of objects would need pickle."""
    dtype: Any = getattr(column, "dtype", None)
    if hasattr(dtype, "is_temporal") and dtype.is_temporal():  # a polars column of dates or times
        column = column.cast(str)
    array = _as_numpy(name, column)
    if _holds_objects(array):
        words = ["" if cell is None else str(cell) for cell in array.ravel().tolist()]
        return np.array(words, dtype=str).reshape(array.shape)
    return array


class _SpooledArray:
    """An array whose batches wait in a temporary file. Their types may differ, as strings' do."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._dtypes: list[np.dtype] = []
        self._shapes: list[tuple[int, ...]] = []

    def append(self, batch: np.ndarray) -> None:
        self._spool.write(batch.tobytes())
        self._dtypes.append(batch.dtype)
        self._shapes.append(batch.shape)

    def write_npy(self, file: IO[bytes]) -> None:
        common = np.result_type(*set(self._dtypes))
        header = {
            "descr": npy.dtype_to_descr(common),
            "fortran_order": False,
            "shape": self._whole_shape(),
        }
        npy.write_array_header_1_0(file, header)
        self._spool.seek(0)
        for dtype, shape in zip(self._dtypes, self._shapes, strict=True):
            data = self._spool.read(dtype.itemsize * math.prod(shape))
            file.write(np.frombuffer(data, dtype).astype(common, copy=False).tobytes())

    def _whole_shape(self) -> tuple[int, ...]:
        if not self._shapes[0]:  # a scalar
            return ()
        rows = sum(shape[0] for shape in self._shapes)
        return (rows, *self._shapes[0][1:])


def _write_npz(file: IO[bytes], batches: Batches) -> None:
    """An array's header holds its length, so each column waits on disk until the last batch."""
    with ExitStack() as stack:
        arrays: dict[str, _SpooledArray] = {}
        for batch in batches:
            for name, column in batch.items():
                if name not in arrays:
                    spool = stack.enter_context(TemporaryFile(dir=Path(file.name).parent))
                    arrays[name] = _SpooledArray(spool)
                arrays[name].append(_as_fixed_size(name, column))
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.write_npy(member)


def _write_safetensors(file: IO[bytes], batches: Batches) -> None:
    """The library writes from memory, so this format alone is not streamed."""
    pieces: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for name, column in batch.items():
            array = _as_fixed_size(name, column)
            if array.dtype.kind in "US":
                raise DataError(f"column '{name}' is text, which safetensors cannot hold; use .npz")
            pieces.setdefault(name, []).append(array)
    arrays = {name: np.concatenate(column) for name, column in pieces.items()}
    file.write(safetensors.numpy.save(arrays))


_WRITERS: dict[str, Writer] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, separator="\t"),
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json,
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
}
