"""What the formats that are text share: they are UTF-8, and may be compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TextIO

from mlnood.data.formats.base import DataFile
from mlnood.errors import FileError
from mlnood.memory import LARGE

BLOCK_CHARACTERS = LARGE  # parsed at a time

_USUAL_EXPANSION = 10


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # an open member keeps the file open
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not member.filename.startswith("__MACOSX/")
        ]
        if len(members) != 1:
            raise FileError(f"{path.name} holds {len(members)} files, not one; unpack it")
        return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


class TextFile(DataFile):
    def open_text(self) -> TextIO:
        decompress = DECOMPRESSORS.get(self.path.suffix.lower())
        if decompress is None:
            return self.path.open(encoding="utf-8-sig")
        stream = io.BufferedReader(_Expanding(decompress(self.path), self))
        return io.TextIOWrapper(stream, encoding="utf-8-sig")

    @property
    def likely_bytes(self) -> int:
        is_compressed = self.path.suffix.lower() in DECOMPRESSORS
        return super().likely_bytes * (_USUAL_EXPANSION if is_compressed else 1)


class _Expanding(io.RawIOBase):
    """Decompressed bytes, up to the limit. No header of these formats tells their size for sure."""

    def __init__(self, stream: Any, file: DataFile) -> None:
        self._stream = stream
        self._file = file
        self._total = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._total += count
        self._file.check_expansion(self._total)
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()
