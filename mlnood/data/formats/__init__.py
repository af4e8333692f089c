"""Finding data files, and opening each with the reader for its format.

base               what every format supplies, and a chunk of a file as a table
archives           .npz, .safetensors and .pt
parquet, excel     those formats
text               what CSV and JSON share: the encoding, and compression
json               a list of rows, and JSON Lines
csv, csv_quotes    CSV and TSV, and stray quotation marks in them
header             the search for the header of a CSV file or a sheet
"""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from mlnood.data.formats.archives import Archive, Npz, Pt, Safetensors
from mlnood.data.formats.base import DataFile
from mlnood.data.formats.json import JsonLines, JsonList
from mlnood.data.formats.text import DECOMPRESSORS
from mlnood.errors import FileError, did_you_mean
from mlnood.files import PathLike

Opener = Callable[[Path, str], DataFile]


def _open_parquet(path: Path, shown_path: str) -> DataFile:
    from mlnood.data.formats.parquet import Parquet

    return Parquet(path, shown_path)


def _open_csv(path: Path, shown_path: str) -> DataFile:
    from mlnood.data.formats.csv import Csv

    return Csv(path, shown_path)


def _open_excel(path: Path, shown_path: str) -> DataFile:
    from mlnood.data.formats.excel import Excel

    return Excel(path, shown_path)


# Some formats are imported on use, so that arrays are read without their libraries.
_TEXT_OPENERS: dict[str, Opener] = {
    ".csv": _open_csv,
    ".tsv": _open_csv,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonList,
}
_OPENERS: dict[str, Opener] = {
    ".npz": Npz,
    ".safetensors": Safetensors,
    ".pt": Pt,
    ".pth": Pt,
    ".parquet": _open_parquet,
    ".pq": _open_parquet,
    ".xlsx": _open_excel,
    **_TEXT_OPENERS,
}
# Beside shards of another format, these hold notes and settings far more often than rows.
_SIDE_FILES = (".json", ".xlsx")


def _format_of(path: Path) -> str | None:
    """The suffix that names it, if it is a known one: ".csv" for both a.csv and a.csv.gz."""
    suffix, known = path.suffix.lower(), _OPENERS
    if suffix in DECOMPRESSORS:
        suffix, known = path.with_suffix("").suffix.lower(), _TEXT_OPENERS
    return suffix if suffix in known else None


def open_file(path: Path, shown_path: str) -> DataFile:
    suffix = _format_of(path)
    if suffix is None:
        raise FileError(
            f"cannot read {shown_path}: its name must end in one of {', '.join(_OPENERS)}; "
            f"CSV and JSON may be compressed, as in .csv.gz ({', '.join(DECOMPRESSORS)})"
        )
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
    files = _shards_among(matches)
    if not files:
        raise FileError(f"no data files ({', '.join(_OPENERS)}) in {pattern}")
    return sorted(files, key=_natural_order)


def _shards_among(paths: list[Path]) -> list[Path]:
    files = {path for path in paths if _format_of(path) and path.is_file()}
    files -= {path for path in files if path.name.startswith("~$")}  # Excel's lock on an open file
    files -= {  # a compressed copy would repeat the rows of the file beside it
        path
        for path in files
        if path.suffix.lower() in DECOMPRESSORS and path.with_suffix("") in files
    }
    return [path for path in files if _format_of(path) not in _SIDE_FILES] or list(files)


def _everything_in(folder: str) -> str:
    return str(Path(glob.escape(folder), "*"))


def _matches(pattern: str) -> list[Path]:
    return list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (may be absolute)


def _natural_order(path: Path) -> tuple[str, Path]:
    """The path with its numbers padded to one width, so that they sort by value."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)), path
