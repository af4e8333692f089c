"""Running one function over chunks of rows, in order: in this process or on a Dask cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, Protocol

from tqdm import tqdm

from mlnood.errors import Error, SettingError, import_extra


class Chunked(Protocol):
    """A table, or a file that holds one."""

    def chunks(self, rows: int) -> Iterator[Any]: ...


class ChunkResult(NamedTuple):
    rows: int
    value: Any


def map_here(fn: Callable[[Any], Any], part: Chunked, rows: int) -> Iterator[ChunkResult]:
    return (ChunkResult(chunk.rows, fn(chunk)) for chunk in part.chunks(rows))


def map_on_cluster(
    client: Any, fn: Callable[[Any], Any], parts: Iterable[Chunked], rows: int
) -> Iterator[ChunkResult]:
    """One task for each part.

    Nothing is scattered: every value is a task's result, which Dask computes again if the worker
    that held it dies. Values travel as bytes, so Dask neither inspects nor rebuilds them.
    """
    distributed = import_extra("distributed", "dask")
    sent_fn = client.submit(bytes, _pickled(fn), pure=False)
    tasks = (client.submit(_run_task, sent_fn, _pickled(part), rows, pure=False) for part in parts)
    threads = max(sum(client.nthreads().values()), 2)
    # Enough to keep every thread busy, and few enough that finished results do not pile up.
    running = deque(islice(tasks, 2 * threads))
    try:
        while running:
            results = pickle.loads(running.popleft().result())
            running.extend(islice(tasks, 1))
            yield from results
    except (distributed.KilledWorker, CancelledError) as error:
        raise Error(f"the Dask cluster could not finish the job: {error}") from error
    finally:
        running.clear()  # which releases the tasks


def _run_task(fn: bytes, part: bytes, rows: int) -> bytes:
    return _pickled(list(map_here(pickle.loads(fn), pickle.loads(part), rows)))


def _pickled(value: Any) -> bytes:
    """By cloudpickle, which also takes lambdas and closures."""
    return import_extra("cloudpickle", "dask").dumps(value)


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """A client of the Dask scheduler at `address`."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        yield client


def progress_bar(rows: int | None, label: str) -> tqdm:
    """It appears after a second, and only on a terminal, which is what `disable=None` asks."""
    return tqdm(
        total=rows, desc=label, disable=None, unit=" rows", unit_scale=True, delay=1, leave=False
    )
