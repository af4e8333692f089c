"""Inputs in batches, whichever way they were given, and randomness that leaves no trace."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from mlnood.checks import check_count, check_seed
from mlnood.data import Table, as_table, as_tensor
from mlnood.errors import DataError
from mlnood.nn.images import ImageFiles

Batch = tuple[Any, dict[str, Any]]

_CPU = torch.device("cpu")
_ARRAYS = Tensor, np.ndarray, ImageFiles


class Batches:
    """(inputs, labels by column name) from a loader, a data set, an array or (array, labels).

    Labels that come without a name are those of `target`. `bits` is a network's, for picture files.
    """

    def __init__(
        self, data: Any, size: int, target: str = "", shuffle: bool = False, bits: int | None = None
    ) -> None:
        check_count("the batch size", size)
        if isinstance(data, Dataset):
            data = DataLoader(data, size, shuffle and not isinstance(data, IterableDataset))
        first = data[0] if isinstance(data, tuple) and data else data
        self.labels: dict[str, Any] = {}  # all of them, where they are at hand
        self.bits: int | None = None  # on which picture files are read
        if isinstance(first, _ARRAYS):
            inputs, labels = _inputs_and_labels(data, target)
            if isinstance(inputs, ImageFiles):
                inputs = inputs.on_scale(bits)
                self.bits = inputs.bits
            data = _Slices(inputs, labels, size, shuffle)
            self.labels = data.labels
        elif isinstance(data, str | Mapping) or not isinstance(data, Iterable):
            raise DataError(
                "inputs must be a DataLoader, a Dataset, an array or a pair (array, labels), "
                f"not {type(data).__name__}"
            )
        self._source, self._target = data, target

    @property
    def count(self) -> int | None:
        """How many batches there are, unless the source does not know."""
        try:
            return len(self._source) if isinstance(self._source, Sized) else None
        except TypeError:  # a loader over an IterableDataset
            return None

    def progress(self, label: str) -> Iterable[Batch]:
        return tqdm(self, label, self.count, leave=False, disable=None, delay=0.5)

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for batch in self._source:
            empty = False
            yield _inputs_and_labels(batch, self._target)
        if empty:
            raise DataError("there are no inputs")


class _Slices:
    """Arrays in memory, cut by indexing: far quicker than a DataLoader's row by row."""

    def __init__(self, inputs: Any, labels: dict[str, Any], size: int, shuffle: bool) -> None:
        self.inputs, self.size, self.shuffle = inputs, size, shuffle
        self.labels = dict(Table(labels)) if labels else {}
        for name in labels:
            if len(labels[name]) != len(inputs):
                raise DataError(f"there are {len(inputs)} inputs, but {len(labels[name])} labels")

    def __len__(self) -> int:
        return math.ceil(len(self.inputs) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        count = len(self.inputs)
        if not count:
            return
        row_numbers = torch.randperm if self.shuffle else torch.arange
        order = row_numbers(count, device="cpu")
        # Of even size, since batch normalisation cannot learn from a last batch of one row.
        batches = np.array_split(order.numpy(), len(self))
        if isinstance(self.inputs, ImageFiles) and not self.shuffle:
            inputs = _read_ahead(self.inputs, batches)
        else:  # in training, a `prepare` that draws random numbers must do so in a fixed order
            inputs = (self.inputs[rows] for rows in batches)
        for rows, of_rows in zip(batches, inputs, strict=True):
            yield of_rows, {name: column[rows] for name, column in self.labels.items()}


def _read_ahead(files: ImageFiles, batches: list[np.ndarray]) -> Iterator[Tensor]:
    """The next batch is decoded while the network works on this one."""
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(files.__getitem__, batches[0])
        for rows in batches[1:]:
            ready = pending.result()
            pending = thread.submit(files.__getitem__, rows)
            yield ready
        yield pending.result()


def _inputs_and_labels(batch: Any, target: str) -> Batch:
    inputs, *rest = batch if isinstance(batch, tuple | list) else (batch,)
    if not isinstance(inputs, _ARRAYS) or len(rest) > 1:
        found = f"{len(rest) + 1} items" if len(rest) > 1 else type(inputs).__name__
        raise DataError(
            f"a batch must be a tensor or a pair (tensor, labels), not {found}; "
            "several concepts' labels go in one dict, as in (images, {'class': y, 'color': z})"
        )
    labels = rest[0] if rest else {}
    if hasattr(labels, "columns"):
        labels = as_table(labels)
    named = labels if isinstance(labels, Mapping) else {target: labels}
    inputs = inputs if isinstance(inputs, ImageFiles) else as_tensor(inputs, "the inputs")
    return inputs, {str(key).casefold(): named[key] for key in named}


def device_of(network: nn.Module, otherwise: torch.device = _CPU) -> torch.device:
    tensor = next(chain(network.parameters(), network.buffers()), None)
    return otherwise if tensor is None else tensor.device


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for a block, and then put the caller's state back."""
    check_seed(seed)
    devices = [device] if device is not None and device.type != "cpu" else []
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        for each in devices:
            state = torch.Generator(each).manual_seed(seed).get_state()
            torch.get_device_module(each).set_rng_state(state, each)
        yield
