"""Running one function over a table's chunks, in order: in this process or on a Dask cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from mlnood.data.shards import Shards, open_table
from mlnood.data.table import Table
from mlnood.errors import Error, SettingError, import_extra

T = TypeVar("T")


def mapped(table: Table, fn: Callable[[Table], T], rows: int, label: str) -> Iterator[T]:
    if table.client is None:
        results = ((chunk.rows, fn(chunk)) for chunk in table.chunks(rows))
    else:
        results = _on_cluster(table, fn, rows)
    look: Any = {"unit": " rows", "unit_scale": True, "delay": 1, "leave": False}
    with tqdm(total=table.known_rows, desc=label, disable=None, **look) as progress:
        for done, result in results:
            progress.update(done)
            yield result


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


def _on_cluster(table: Table, fn: Callable[[Table], T], rows: int) -> Any:
    """One task for each shard, or for each chunk of a table in memory.

    Nothing is scattered: every value is a task's result, which Dask computes again if the worker
    that held it dies. Values travel as bytes, so Dask neither inspects nor rebuilds them.
    """
    distributed = import_extra("distributed", "dask")
    dumps, client = import_extra("cloudpickle", "dask").dumps, table.client
    parts: Iterator[Any] = table.chunks(rows)
    if isinstance(table, Shards):
        parts = ((source.path, source.shown) for source in table.sources)
    job = client.submit(bytes, dumps(fn), pure=False)
    tasks = (client.submit(_work, job, dumps(part), rows, pure=False) for part in parts)
    # Enough to keep every thread busy, and few enough that finished results do not pile up.
    running = deque(islice(tasks, 2 * max(sum(client.nthreads().values()), 2)))
    total = 0
    try:
        while running:
            results = pickle.loads(running.popleft().result())
            running.extend(islice(tasks, 1))
            total += sum(done for done, _ in results)
            yield from results
    except (distributed.KilledWorker, CancelledError) as error:
        raise Error(f"the Dask cluster could not finish the job: {error}") from error
    finally:
        running.clear()  # which releases the tasks
    if not total:
        raise table._error("the data has no rows")


def _work(job: bytes, part: bytes, rows: int) -> bytes:
    fn, where = pickle.loads(job), pickle.loads(part)
    chunks = (
        [where] if isinstance(where, Table) else open_table(Path(where[0]), where[1]).batches(rows)
    )
    results: bytes = import_extra("cloudpickle", "dask").dumps([(c.rows, fn(c)) for c in chunks])
    return results
