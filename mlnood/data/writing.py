"""Writing scores and data sets, batch by batch. An output appears whole or not at all."""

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

from mlnood.data.arrays import Fault, cells
from mlnood.data.layout import column_name
from mlnood.data.table import Table
from mlnood.display import listing, printable
from mlnood.errors import DataError, FileError, did_you_mean
from mlnood.files import PathLike, atomic

if TYPE_CHECKING:
    import polars as pl

HELD = 16 << 20  # bytes of Parquet output that are kept in memory

Columns = Mapping[str, Any]
Batches = Iterable[Columns]
Writer = Callable[[IO[bytes], Batches], None]


def carried(table: Table, names: Sequence[str]) -> dict[str, Any]:
    """Columns to copy to an output, as they were stored: an id 007 in a CSV file stays 007."""
    columns = {}
    for name in names:
        if column_name(name) not in table._columns:
            table._check_even(column_name(name), table)
            hint = did_you_mean(column_name(name), table)
            raise table._error(f"no column '{name}' to keep; found {listing(table)}{hint}")
        columns[name] = column = table.stored([column_name(name)])[0]
        if str(getattr(column, "dtype", "")) == "String":
            for row in column.str.contains("\ufffd", literal=True).arg_true()[:1]:
                raise DataError(f"{table.place(row)}, column '{name}': the text is not UTF-8")
    return columns


def write(path: PathLike | None, batches: Columns | Batches, *, json: bool = False) -> None:
    """Write one mapping of columns, or a stream of them, in the format that `path` ends in.

    With no path, print CSV, or with `json` a JSON list, once the last batch has succeeded.
    """
    batches = [batches] if isinstance(batches, Mapping) else batches
    if path is None:
        return _print(batches, *((_json, _ascii) if json else (_csv, printable)))
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise FileError(f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}")
    with atomic(path) as scratch, scratch.open("wb") as file:
        _WRITERS[suffix](file, batches)


def _ascii(json: str) -> str:
    """The same JSON, with no character left that a terminal might obey."""
    return json if json.isascii() else re.sub(r"[^\0-~]+", lambda run: dumps(run[0])[1:-1], json)


def _print(batches: Batches, writer: Writer, escape: Callable[[str], str]) -> None:
    try:
        with TemporaryFile() as spool:
            writer(spool, batches)
            spool.seek(0)
            with TextIOWrapper(spool, encoding="utf-8", newline="") as text:
                while block := text.read(1 << 20):
                    sys.stdout.write(escape(block))
    except BrokenPipeError:
        raise
    except (OSError, UnicodeError) as error:
        raise FileError(f"cannot write to standard output: {error}") from error


def _array(name: str, column: Any) -> np.ndarray:
    try:
        array = cells(column)
    except Fault as fault:
        raise DataError(f"cannot write column '{name}': {fault}") from None
    if isinstance(array, np.ndarray):
        return array
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)


def _frame(columns: Columns, flat: bool = False) -> "pl.DataFrame":
    """With `flat`, each further axis adds a suffix to the name; without, cells are lists."""
    import polars as pl

    series = []
    for name, column in columns.items():
        if isinstance(column, list):
            column = pl.Series(column, strict=False)
        if not isinstance(column, pl.Series) or (flat and column.dtype.is_nested()):
            array = _array(name, column)
            array = array.astype(np.float32) if array.dtype == np.float16 else array
            array = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
            for index in np.ndindex(array.shape[1:] if flat else ()):
                cut = array[:, *index]
                values = cut.tolist() if cut.dtype.kind in "OT" else cut
                series.append(pl.Series("_".join([name, *map(str, index)]), values, strict=False))
        else:
            series.append(column.alias(name))
    return pl.DataFrame(series)


def _csv(file: IO[bytes], batches: Batches, separator: str = ",") -> None:
    import polars as pl

    def inert(text: pl.Series) -> pl.Series:
        """A spreadsheet runs a cell that starts with = + - or @, unless an apostrophe leads."""
        if text.dtype.is_numeric() or text.dtype == pl.Boolean:
            return text
        text = text.cast(pl.String)
        number = text.str.contains(r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$")
        return text.zip_with(
            number.fill_null(True), text.str.replace(r"^(\s*[=+@-]|[\t\r])", "'$1")
        )

    for at, batch in enumerate(batches):
        frame = _frame(batch, flat=True)
        names = inert(pl.Series(frame.columns))
        frame = pl.DataFrame(dict(zip(names, map(inert, frame.get_columns()), strict=True)))
        file.write(frame.write_csv(include_header=not at, separator=separator).encode())


def _json_lines(file: IO[bytes], batches: Batches) -> None:
    for batch in batches:
        file.write(_frame(batch).write_ndjson().encode())


def _json(file: IO[bytes], batches: Batches) -> None:
    file.write(b"[")
    for at, batch in enumerate(batches):
        lines = _frame(batch).write_ndjson().rstrip("\n").replace("\n", ",\n")
        file.write(f"{',' * bool(at)}\n{lines}".encode())
    file.write(b"\n]\n")


def _parquet(file: IO[bytes], batches: Batches) -> None:
    """Polars cannot append to a Parquet file, so what exceeds `HELD` waits on disk beside it."""
    import polars as pl

    with TemporaryDirectory(".partial", ".", Path(file.name).parent) as folder:
        parts: list[pl.LazyFrame] = []
        held, size = [], 0.0
        for frame in map(_frame, batches):
            held.append(frame)
            size += frame.estimated_size()
            if size > HELD:
                path = Path(folder, str(len(parts)))
                path.write_bytes(pl.concat(held, how="vertical_relaxed").write_ipc(None).getvalue())
                parts.append(pl.scan_ipc(path, glob=False))
                held, size = [], 0
        if held:
            parts.append(pl.concat(held, how="vertical_relaxed").lazy())
        try:
            # Scores hardly compress, so the quick codec costs little space.
            pl.concat(parts, how="vertical_relaxed").sink_parquet(file, compression="snappy")
        except pl.exceptions.PolarsError as error:  # a full disk, among others
            raise OSError(str(error).partition("\n")[0]) from error


def _storable(name: str, column: Any) -> np.ndarray:
    """Text as a string array, since an array of objects would need pickle."""
    if hasattr(column, "dtype") and getattr(column.dtype, "is_temporal", bool)():
        column = column.cast(str)
    array = _array(name, column)
    if array.dtype.kind in "OT":
        words = ["" if cell is None else str(cell) for cell in array.ravel().tolist()]
        return np.array(words, dtype=str).reshape(array.shape)
    return array


def _npz(file: IO[bytes], batches: Batches) -> None:
    """An array's header holds its length, so each column waits on disk until the last batch."""
    with ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {}
        pieces: dict[str, list[tuple[np.dtype, tuple[int, ...]]]] = {}
        for batch in batches:
            for name, column in batch.items():
                if name not in spools:
                    spools[name] = stack.enter_context(TemporaryFile(dir=Path(file.name).parent))
                array = _storable(name, column)
                spools[name].write(array.tobytes())
                pieces.setdefault(name, []).append((array.dtype, array.shape))
        archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        for name, spool in spools.items():
            dtypes, shapes = zip(*pieces[name], strict=True)
            common = np.result_type(*set(dtypes))
            total = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()
            header = {"descr": npy.dtype_to_descr(common), "fortran_order": False, "shape": total}
            spool.seek(0)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for dtype, shape in pieces[name]:
                    data = spool.read(dtype.itemsize * int(np.prod(shape)))
                    member.write(np.frombuffer(data, dtype).astype(common, copy=False).tobytes())


def _safetensors(file: IO[bytes], batches: Batches) -> None:
    """The library writes from memory, so this format alone is not streamed."""
    pieces: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for name, column in batch.items():
            pieces.setdefault(name, []).append(_storable(name, column))
            if pieces[name][-1].dtype.kind in "US":
                raise DataError(f"column '{name}' is text, which safetensors cannot hold; use .npz")
    file.write(safetensors.numpy.save({name: np.concatenate(p) for name, p in pieces.items()}))


_WRITERS: dict[str, Writer] = {
    ".csv": _csv,
    ".tsv": partial(_csv, separator="\t"),
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".npz": _npz,
    ".safetensors": _safetensors,
}
