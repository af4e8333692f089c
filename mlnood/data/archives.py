"""Files of named arrays: .npz, .safetensors and .pt. None of them can run code."""

import math
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from safetensors import safe_open

from mlnood.data.arrays import length
from mlnood.data.source import Read, Source
from mlnood.data.table import Table
from mlnood.errors import DataError, FileError

# A file may hold this many bytes in any case, and more while it expands less than so many times.
FREE_BYTES, MOST_EXPANSION = 256 << 20, 200


class Archive(Source):
    """Arrays that need not have equal lengths until they are used as a table."""

    lengths: dict[Any, int]  # by key; -1 for an entry with no rows

    def read(self, key: Any, rows: Any) -> Any:
        """Rows of one entry, by a slice; or with `...`, all of it."""
        raise NotImplementedError

    def reader(self) -> Read:
        def read(names: Sequence[str], start: int, stop: int) -> list[Any]:
            with self.reading():
                return [self.read(self.keys[name], slice(start, stop)) for name in names]

        return read

    def as_table(self) -> None:
        """Settle the number of rows, as a table in memory would."""
        self.rows = 0
        if any(self.lengths.values()):
            try:
                table = Table({key: range(n) if n >= 0 else 0 for key, n in self.lengths.items()})
            except DataError as error:
                raise DataError(f"{self.shown}: {error}") from None
            self.rows, self.uneven = table.rows, table._uneven
            self.name_columns((key, key) for key, n in self.lengths.items() if n == table.rows)

    def check_expansion(self, size: int) -> None:
        stored = self.path.stat().st_size
        if size > max(FREE_BYTES, MOST_EXPANSION * stored):
            raise FileError(
                f"{self.shown} expands from {stored:,} to {size:,} bytes, past the limit of "
                f"{MOST_EXPANSION} times its size; if it is genuine, save it uncompressed"
            )


class Npz(Archive):
    format = "an .npz archive"

    def open(self) -> None:
        self._headers = {}
        with zipfile.ZipFile(self.path) as archive:
            self.check_expansion(sum(entry.file_size for entry in archive.infolist()))
            for entry in archive.infolist():
                if entry.filename.endswith(".npy"):
                    with archive.open(entry) as member:
                        old = npy.read_magic(member) == (1, 0)
                        parse = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                        (shape, fortran, dtype), offset = parse(member), member.tell()
                    size = math.prod(shape) * dtype.itemsize
                    if not dtype.hasobject and offset + size != entry.file_size:
                        raise ValueError(f"{entry.filename} does not hold its shape, {shape}")
                    self._headers[entry.filename[:-4]] = shape, fortran, dtype, offset
        self.lengths = {key: (*head[0], -1)[0] for key, head in self._headers.items()}

    def read(self, key: str, rows: Any) -> np.ndarray:
        if self._headers[key][2].hasobject:
            raise FileError(
                f"{self.shown}: '{key}' is a pickled object array, which could run code; "
                "save text with .astype(str), and numbers with .astype(float)"
            )
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
            return npy.read_array(member, allow_pickle=False)[rows]

    def reader(self) -> Read:
        members: dict[str, IO[bytes]] = {}  # left open, since seeking means decompressing again
        whole: dict[str, np.ndarray] = {}
        archives: list[zipfile.ZipFile] = []
        lock = Lock()

        def part(key: str, start: int, stop: int) -> np.ndarray:
            shape, fortran, dtype, offset = self._headers[key]
            if fortran or dtype.hasobject or stop - start == shape[0]:  # no rows lie together
                if key not in whole:
                    whole[key] = self.read(key, ...)
                return whole[key][start:stop]
            if key not in members:
                archives[:] = archives or [zipfile.ZipFile(self.path)]
                members[key] = archives[0].open(f"{key}.npy")
            size = math.prod(shape[1:]) * dtype.itemsize
            members[key].seek(offset + start * size)
            data = members[key].read((stop - start) * size)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:]).copy()

        def read(names: Sequence[str], start: int, stop: int) -> list[Any]:
            with lock, self.reading():
                return [part(self.keys[name], start, stop) for name in names]

        return read


class Safetensors(Archive):
    format = "a safetensors file"

    def open(self) -> None:
        with safe_open(self.path, framework="pt") as file:
            keys = file.keys()
            self.lengths = {key: (*file.get_slice(key).get_shape(), -1)[0] for key in keys}

    def read(self, key: str, rows: Any) -> torch.Tensor:
        # Mapped anew each time, so that pages that were read do not stay in this process.
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(key)[rows].clone()


class Pt(Archive):
    format = "a file from torch.save"

    def open(self) -> None:
        self._mapped = zipfile.is_zipfile(self.path)
        if self._mapped:
            with zipfile.ZipFile(self.path) as archive:
                self.check_expansion(sum(entry.file_size for entry in archive.infolist()))
                self._mapped = not any(entry.compress_type for entry in archive.infolist())
        entries = self._load()
        tensors = [entry for entry in entries.values() if isinstance(entry, torch.Tensor)]
        self.check_expansion(sum(tensor.numel() * tensor.element_size() for tensor in tensors))
        self.lengths = {key: length(entry) for key, entry in entries.items()}
        # Tensors alone are quick to map anew, so that pages that were read do not stay.
        self._kept = None if self._mapped and len(tensors) == len(entries) else entries

    def _load(self) -> Mapping[Any, Any]:
        try:
            entries = torch.load(self.path, "cpu", weights_only=True, mmap=self._mapped)
        except pickle.UnpicklingError as error:
            raise FileError(
                f"{self.shown} is damaged, or holds objects that could run code when loaded; "
                "save a dict of plain tensors (NumPy arrays belong in an .npz)"
            ) from error
        if not isinstance(entries, Mapping):
            raise DataError(
                f"{self.shown} holds a {type(entries).__name__}; save a dict that names each "
                "tensor, such as {'class_logits': logits}"
            )
        return entries

    def read(self, key: Any, rows: Any) -> Any:
        entry = (self._kept or self._load())[key]
        if isinstance(entry, torch.Tensor):
            return entry.detach()[rows].clone()
        return entry if rows is ... else entry[rows]
