"""From whatever a backbone returns to one vector for each input. Nothing is pooled unasked."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from mlnood.checks import check_choice
from mlnood.display import listing
from mlnood.errors import DataError

Pool = str | Callable[[Any], Tensor] | None

# Each takes (n, tokens, d).
POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda tokens: tokens.mean(1),
    "max": lambda tokens: tokens.amax(1),
    "cls": lambda tokens: tokens[:, 0],
}


def pooled(output: Any, pool: Pool) -> Tensor:
    """(n, d), from that, from tokens (n, tokens, d), or from maps (n, d, height, width)."""
    if callable(pool):
        output, pool = pool(output), None
    elif pool is not None:
        check_choice("pool", pool, POOLS)
    if not isinstance(output, Tensor):
        key = next(iter(output), 0) if isinstance(output, Mapping) else 0
        raise DataError(
            f"the features are {describe(output)}, not a tensor; pass a function that picks and "
            f"pools them, such as pool=lambda output: output[{key!r}].mean(1)"
        )
    if output.ndim == 2 or (output.ndim > 2 and output.shape[2:].numel() == 1):
        return output.flatten(1)
    if pool is None or output.ndim < 2:
        raise DataError(
            f"the features have shape {tuple(output.shape)}, not (n, d); say how to pool them: "
            "pool='mean', pool='max', pool='cls' (the first token) or a function"
        )
    return POOLS[pool](output if output.ndim == 3 else output.flatten(2).mT)


def describe(output: Any) -> str:
    keys = f" with keys {listing(output)}" if isinstance(output, Mapping) else ""
    return f"a {type(output).__name__}{keys}"
