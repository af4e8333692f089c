"""Finding data files, and opening each with the reader for its format.

base                  what every format supplies, and a chunk of a file as a table
archives              .npz, .safetensors and .pt
parquet, json_lines   those formats
csv, csv_header       CSV and TSV, and the search for their header and separator
"""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from mlnood.data.formats.archives import Archive, Npz, Pt, Safetensors
from mlnood.data.formats.base import DataFile
from mlnood.data.formats.json_lines import JsonLines
from mlnood.errors import FileError, did_you_mean
from mlnood.files import PathLike


def _open_parquet(path: Path, shown_path: str) -> DataFile:
    from mlnood.data.formats.parquet import Parquet

    return Parquet(path, shown_path)


def _open_csv(path: Path, shown_path: str) -> DataFile:
    from mlnood.data.formats.csv import Csv

    return Csv(path, shown_path)


# Two formats are imported on use, so that arrays are read without polars.
_OPENERS: dict[str, Callable[[Path, str], DataFile]] = {
    ".npz": Npz,
    ".safetensors": Safetensors,
    ".pt": Pt,
    ".pth": Pt,
    ".parquet": _open_parquet,
    ".pq": _open_parquet,
    ".csv": _open_csv,
    ".tsv": _open_csv,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
}


def open_file(path: Path, shown_path: str) -> DataFile:
    suffix = path.suffix.lower()
    if suffix not in _OPENERS:
        known = ", ".join(_OPENERS)
        raise FileError(f"cannot read {shown_path}: its name must end in one of {known}")
    return _OPENERS[suffix](path.absolute(), shown_path)


def open_shard(path: Path, shown_path: str) -> DataFile:
    """A file whose arrays are the columns of one table."""
    file = open_file(path, shown_path)
    if isinstance(file, Archive):
        file.settle_columns()
    return file


def find_files(pattern: PathLike) -> list[Path]:
    """The files that a path, a folder or a glob names; shard-2 comes before shard-10."""
    given = os.path.expanduser(pattern)  # noqa: PTH111 (pathlib raises for an unknown user)
    path = Path(given)
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return [path]
    if os.path.isdir(given):  # noqa: PTH112
        matches = _matches(_everything_in(given))
    elif os.path.exists(given):  # noqa: PTH110
        raise FileError(f"cannot read {path}: it is not a regular file")
    elif glob.has_magic(given):
        matches = _matches(given)
    else:
        siblings = _matches(_everything_in(str(path.parent)))
        hint = did_you_mean(path.name, (sibling.name for sibling in siblings))
        raise FileError(f"cannot read {path}: no such file{hint}")
    files = [match for match in matches if match.suffix.lower() in _OPENERS and match.is_file()]
    if not files:
        raise FileError(f"no data files ({', '.join(_OPENERS)}) in {pattern}")
    return sorted(files, key=_natural_order)


def _everything_in(folder: str) -> str:
    return str(Path(glob.escape(folder), "*"))


def _matches(pattern: str) -> list[Path]:
    return list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (may be absolute)


def _natural_order(path: Path) -> str:
    """The path with its numbers padded to one width, so that they sort by value."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
