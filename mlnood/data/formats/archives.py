"""Files of named arrays: .npz, .safetensors and .pt. None of them can run code."""

import math
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from threading import Lock
from types import EllipsisType
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from safetensors import safe_open

from mlnood.data.formats.base import ColumnReader, DataFile
from mlnood.data.layout import by_column_name
from mlnood.data.lengths import length, settle_rows
from mlnood.errors import DataError, FileError


class Archive(DataFile):
    """Arrays that need not have equal lengths until they are used as a table."""

    lengths: dict[Any, int | None]  # by the file's own key; None for an entry that is no array

    def read_entry(self, key: Any, rows: slice | EllipsisType) -> Any:
        """Rows of one entry, by a slice; or with `...`, all of it."""
        raise NotImplementedError

    def new_reader(self) -> ColumnReader:
        def read(names: Sequence[str], span: range) -> list[Any]:
            rows = slice(span.start, span.stop)
            with self.reading():
                return [self.read_entry(self.keys[name], rows) for name in names]

        return read

    def settle_columns(self) -> None:
        """Decide how many rows there are, and which entries are columns, as a table would."""
        if all(size == 0 for size in self.lengths.values()):  # no error: other shards may have rows
            self.rows = 0
            return
        try:
            self.rows, self.uneven = settle_rows(by_column_name(self.lengths))
        except DataError as error:
            raise DataError(f"{self.shown_path}: {error}") from None
        for key, size in self.lengths.items():
            if size == self.rows:
                self.add_column(key, key)


def _first_axis(shape: Sequence[int]) -> int | None:
    return shape[0] if shape else None


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    data_offset: int  # in bytes, from the start of the member


class Npz(Archive):
    format = "an .npz archive"

    def read_header(self) -> None:
        self.headers: dict[str, _NpyHeader] = {}
        with zipfile.ZipFile(self.path) as archive:
            members = archive.infolist()
            self.check_expansion(sum(member.file_size for member in members))
            for member in members:
                if member.filename.endswith(".npy"):
                    key = member.filename.removesuffix(".npy")
                    self.headers[key] = _read_npy_header(archive, member)
        self.lengths = {key: _first_axis(header.shape) for key, header in self.headers.items()}

    def read_entry(self, key: str, rows: slice | EllipsisType) -> np.ndarray:
        if self.headers[key].dtype.hasobject:
            raise FileError(
                f"{self.shown_path}: '{key}' is a pickled object array, which could run code; "
                "save text with .astype(str), and numbers with .astype(float)"
            )
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as stream:
            return npy.read_array(stream, allow_pickle=False)[rows]

    def new_reader(self) -> ColumnReader:
        return _NpzReader(self).read


def _read_npy_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _NpyHeader:
    with archive.open(member) as stream:
        if npy.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
        data_offset = stream.tell()
    data_bytes = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and data_offset + data_bytes != member.file_size:
        raise ValueError(f"{member.filename} does not hold its shape, {shape}")
    return _NpyHeader(shape, fortran_order, dtype, data_offset)


class _NpzReader:
    """Leaves each member open between chunks, since seeking means decompressing again."""

    def __init__(self, file: Npz) -> None:
        self._file = file
        self._lock = Lock()
        self._archive: zipfile.ZipFile | None = None
        self._streams: dict[str, IO[bytes]] = {}
        self._whole_arrays: dict[str, np.ndarray] = {}

    def read(self, names: Sequence[str], span: range) -> list[Any]:
        with self._lock, self._file.reading():
            return [self._read_rows(self._file.keys[name], span) for name in names]

    def _read_rows(self, key: str, span: range) -> np.ndarray:
        header = self._file.headers[key]
        rows_lie_together = not (header.fortran_order or header.dtype.hasobject)
        if not rows_lie_together or len(span) == header.shape[0]:
            return self._whole_array(key)[span.start : span.stop]
        row_shape = header.shape[1:]
        row_bytes = math.prod(row_shape) * header.dtype.itemsize
        stream = self._stream(key)
        stream.seek(header.data_offset + span.start * row_bytes)
        data = stream.read(len(span) * row_bytes)
        return np.frombuffer(data, header.dtype).reshape(len(span), *row_shape).copy()

    def _whole_array(self, key: str) -> np.ndarray:
        if key not in self._whole_arrays:
            self._whole_arrays[key] = self._file.read_entry(key, ...)
        return self._whole_arrays[key]

    def _stream(self, key: str) -> IO[bytes]:
        if self._archive is None:
            self._archive = zipfile.ZipFile(self._file.path)
        if key not in self._streams:
            self._streams[key] = self._archive.open(f"{key}.npy")
        return self._streams[key]


class Safetensors(Archive):
    format = "a safetensors file"

    def read_header(self) -> None:
        with safe_open(self.path, framework="pt") as file:
            keys = file.keys()
            self.lengths = {key: _first_axis(file.get_slice(key).get_shape()) for key in keys}

    def read_entry(self, key: str, rows: slice | EllipsisType) -> torch.Tensor:
        # Mapped anew each time, so that pages that were read do not stay in this process.
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(key)[rows].clone()


class Pt(Archive):
    format = "a file from torch.save"

    def read_header(self) -> None:
        self._can_map = False
        if zipfile.is_zipfile(self.path):  # torch's older format is not
            with zipfile.ZipFile(self.path) as archive:
                members = archive.infolist()
            self.check_expansion(sum(member.file_size for member in members))
            self._can_map = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        entries = self._load()
        tensors = [entry for entry in entries.values() if isinstance(entry, torch.Tensor)]
        self.check_expansion(sum(tensor.numel() * tensor.element_size() for tensor in tensors))
        self.lengths = {key: length(entry) for key, entry in entries.items()}
        # Tensors alone are quick to map anew, so that pages that were read do not stay.
        map_anew = self._can_map and len(tensors) == len(entries)
        self._kept_entries = None if map_anew else entries

    def _load(self) -> Mapping[Any, Any]:
        try:
            entries = torch.load(self.path, "cpu", weights_only=True, mmap=self._can_map)
        except pickle.UnpicklingError as error:
            raise FileError(
                f"{self.shown_path} is damaged, or holds objects that could run code when loaded; "
                "save a dict of plain tensors (NumPy arrays belong in an .npz)"
            ) from error
        if not isinstance(entries, Mapping):
            raise DataError(
                f"{self.shown_path} holds a {type(entries).__name__}; save a dict that names each "
                "tensor, such as {'class_logits': logits}"
            )
        return entries

    def read_entry(self, key: Any, rows: slice | EllipsisType) -> Any:
        entries = self._kept_entries or self._load()
        entry = entries[key]
        if isinstance(entry, torch.Tensor):
            return entry.detach()[rows].clone()
        return entry if rows is ... else entry[rows]
