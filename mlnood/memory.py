"""How many rows to work on at once. Every block size in the package comes from here.

A budget is a count of numbers. Which one suits a job depends on how much Python it runs for each
block: little work wants blocks that stay in cache, and much work needs larger ones to repay it.
"""

from functools import cache

import torch

from mlnood.recording import is_recording

CACHED = 2**18  # stays in one core's cache
SMALL = 2**20
MEDIUM = 2**21
LARGE = 2**22
CHUNK = 2**23  # of a data set, read and checked in one go
SAMPLE = 2**26  # of rows that are held in memory to be learned from

_ACCELERATOR = 2**26  # on a GPU, smaller blocks would leave most of it idle


def rows_at_once(
    numbers_per_row: float,
    budget: int = MEDIUM,
    *,
    at_least: int = 1,
    device: torch.device | None = None,
) -> int:
    """How many rows fit the budget, when each takes so many numbers of working memory."""
    if device is not None and device.type != "cpu":
        budget = _ACCELERATOR
    return max(at_least, int(budget // max(numbers_per_row, 1)))


def blocks(rows: int, size: int) -> list[slice]:
    """Consecutive runs of at most `size` rows. A graph takes all of its rows at once."""
    if is_recording():
        return [slice(None)]
    if rows > size:
        _let_blocks_reuse_memory()
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


@cache
def _let_blocks_reuse_memory() -> None:
    """Make and free one large array, which is never written to and so costs nothing.

    glibc keeps free memory of twice the largest array that was ever freed, if that had under
    32 MiB. With less it returns each block's temporaries, and page faults take a third of the time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def working_blocks(
    rows: int, numbers_per_row: float, device: torch.device | None = None
) -> list[slice]:
    """Blocks for a job of many tensor operations, which a few thousand rows are needed to repay."""
    enough = min(2048, rows_at_once(numbers_per_row, LARGE))
    return blocks(rows, rows_at_once(numbers_per_row, MEDIUM, at_least=enough, device=device))
