"""Using several cores: each takes a part of the rows, and none shares an operation with another.

Torch's own threads spin while they wait for each other at the end of every operation. Where other
processes want the same cores, that makes a job of many small operations dozens of times slower.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from threading import Lock
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SHARING = Lock()


@contextmanager
def one_core() -> Iterator[int]:
    """Torch's operations stay in the calling thread. Yields how many cores they might have used.

    Other threads are not affected.
    """
    cores = torch.get_num_threads()
    libraries = _libraries("openmp").lib_controllers if cores > 1 else []
    before = [library.get_num_threads() for library in libraries]
    for library in libraries:
        library.set_num_threads(1)
    try:
        yield cores
    finally:
        for library, threads in zip(libraries, before, strict=True):
            library.set_num_threads(threads)


def in_threads(job: Callable[[Any], T], parts: Sequence[Any], cores: int | None = None) -> list[T]:
    """The job on each part, on so many cores; by default, as many as torch may use."""

    def on_one_core(part: Any) -> T:
        with one_core():
            return job(part)

    cores = cores or torch.get_num_threads()
    if cores > 1 and len(parts) > 1:
        with without_blas_threads() as is_alone:
            if is_alone:  # or else another caller has the other cores
                return list(_pool(cores, os.getpid()).map(on_one_core, parts))
    return [on_one_core(part) for part in parts]


@contextmanager
def without_blas_threads() -> Iterator[bool]:
    """NumPy's products stay in the calling thread, unless this yields False.

    That limit is for the whole process, so one caller at a time may set and restore it.
    """
    if not _SHARING.acquire(blocking=False):
        yield False
        return
    try:
        with _libraries("blas").limit(limits=1):
            yield True
    finally:
        _SHARING.release()


@lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Kept, since each new thread prepares its products anew. A forked process needs its own."""
    return ThreadPoolExecutor(threads, "mlnood")


@cache
def _libraries(kind: str) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api=kind)
