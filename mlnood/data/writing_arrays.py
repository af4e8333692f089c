"""Writing columns as arrays, to .npz and .safetensors files."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import safetensors.numpy
import torch
from numpy.lib import format as npy

from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array
from mlnood.errors import DataError

Columns = Mapping[str, Any]
Batches = Iterable[Columns]


def as_numpy(name: str, column: Any) -> np.ndarray:
    try:
        array = as_array(column)
    except ArrayError as error:
        raise DataError(f"cannot write column '{name}': {error}") from None
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == torch.bfloat16:  # which NumPy lacks
        array = array.float()
    return array.numpy(force=True)


def holds_objects(array: np.ndarray) -> bool:
    """Whether its cells are Python objects or strings of any length, which have no fixed size."""
    return array.dtype.kind in "OT"


def _as_fixed_size(name: str, column: Any) -> np.ndarray:
    """Text and dates become a string array, since an array of objects would need pickle."""
    dtype: Any = getattr(column, "dtype", None)
    if hasattr(dtype, "is_temporal") and dtype.is_temporal():  # a polars column of dates or times
        column = column.cast(str)
    array = as_numpy(name, column)
    if holds_objects(array):
        words = ["" if cell is None else str(cell) for cell in array.ravel().tolist()]
        return np.array(words, dtype=str).reshape(array.shape)
    return array


def _as_arrays(batches: Batches) -> Iterator[tuple[str, np.ndarray]]:
    """Each batch's columns, which must be able to continue those of the first."""
    row_shapes: dict[str, tuple[int, ...]] = {}
    for batch in batches:
        for name, column in batch.items():
            array = _as_fixed_size(name, column)
            first_shape = row_shapes.setdefault(name, array.shape[1:])
            if array.shape[1:] != first_shape:
                raise DataError(
                    f"cannot write column '{name}': its rows have shape {array.shape[1:]}, "
                    f"but {first_shape} in the first batch"
                )
            yield name, array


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


def write_npz(file: IO[bytes], batches: Batches) -> None:
    """An array's header holds its length, so each column waits on disk until the last batch."""
    with ExitStack() as stack:
        arrays: dict[str, _SpooledArray] = {}
        for name, piece in _as_arrays(batches):
            if name not in arrays:
                spool = stack.enter_context(TemporaryFile(dir=Path(file.name).parent))
                arrays[name] = _SpooledArray(spool)
            arrays[name].append(piece)
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.write_npy(member)


def write_safetensors(file: IO[bytes], batches: Batches) -> None:
    """The library writes from memory, so this format alone is not streamed."""
    pieces: dict[str, list[np.ndarray]] = {}
    for name, array in _as_arrays(batches):
        if array.dtype.kind in "US":
            raise DataError(f"column '{name}' is text, which safetensors cannot hold; use .npz")
        pieces.setdefault(name, []).append(array)
    arrays = {name: np.concatenate(column) for name, column in pieces.items()}
    file.write(safetensors.numpy.save(arrays))
