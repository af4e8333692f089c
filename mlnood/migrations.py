"""The format of each kind of saved object, and the steps that bring older files up to it.

A step takes the state of one format and returns that of the next. It works on plain dictionaries
and tensors and calls nothing else in the package, so that later changes cannot alter what it does.
To change what a kind saves, append a step; `tests/released` holds the files that must still open.
"""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]

# For each kind: the step from format 1 to 2, then from 2 to 3, and so on.
STEPS: dict[str, list[Callable[[State], State]]] = {
    "detector": [],
    "posterior": [],
    "concept network": [],
    "online RTL state": [],
}


def current_format(kind: str) -> int:
    return len(STEPS[kind]) + 1


def upgrade(kind: str, state: State, saved_format: int) -> State:
    """A state that was saved in an earlier format, as the current format would hold it."""
    for step in STEPS[kind][saved_format - 1 :]:
        state = step(state)
    return state
