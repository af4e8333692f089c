"""Passes over many rows, in cache-sized blocks and by the faster library for the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

CACHED = 2**18  # float64 values that stay in a core's cache

_SHARING = Lock()


def blocks(features: Tensor, least: int = 1) -> list[slice]:
    """Runs of rows that are cheap to copy into float64."""
    step = max(least, (CACHED if features.is_cpu else 2**24) // features.shape[1])
    return [slice(start, start + step) for start in range(0, len(features), step)]


def native(values: Tensor) -> Any:
    """On a CPU, a NumPy view: its BLAS is the faster, and takes XᵀX by syrk at half price.

    Torch and NumPy have a thread pool each, and one spins while the other waits for its cores.
    A pass over the rows therefore stays in one library, using the operators that they share.
    """
    if not values.is_cpu:
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def library(array: Any) -> Any:
    return torch if isinstance(array, Tensor) else np


def doubles(values: Tensor) -> Any:
    """`native`, in float64."""
    array = native(values)
    return library(array).asarray(array, dtype=library(array).float64)


def lengths(rows: Any) -> Any:
    """What to divide rows by to give them unit length. A row of zeros stays as it is."""
    norms = library(rows).einsum("ij,ij->i", rows, rows) ** 0.5
    return norms + (norms == 0)


def add_product(total: Tensor, left: Any, right: Any) -> None:
    """Add `left @ right`, both native, to `total`."""
    if left.shape[1] < 32 and total.numel() > CACHED:  # writing the product out would cost most
        total.addmm_(torch.as_tensor(left), torch.as_tensor(right))
    else:
        view = native(total)
        view += left @ right


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` amid torch code: by NumPy where that repays the change of thread pools."""
    large = left.numel() * right.shape[-1] > 2**32
    if left.is_cpu and (large or torch.get_num_threads() == 1):
        return torch.from_numpy(left.numpy() @ right.numpy())
    return left @ right


def in_threads(job: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
    """A NumPy job on each part, with a part to a core, since NumPy threads only its products."""
    threads = min(torch.get_num_threads(), len(parts))
    # The limit on BLAS is for the whole process, so one caller at a time may set and restore it.
    if threads < 2 or not _SHARING.acquire(blocking=False):
        return [job(part) for part in parts]
    try:
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(job, parts))
    finally:
        _SHARING.release()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
