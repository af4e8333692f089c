"""Where tensors live.

Rows stay on their device. What was fitted, and all bookkeeping, stay on the CPU; rows on another
device are scored by a copy that lives there.
"""

import copy
from collections.abc import Callable
from functools import cache, wraps
from inspect import isfunction
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
Door = TypeVar("Door", bound=Callable[..., Any])

_COPIES: WeakKeyDictionary[nn.Module, dict[torch.device, nn.Module]] = WeakKeyDictionary()


def placed(module: Module, device: torch.device) -> Module:
    if device.type == "cpu":
        return module
    copies = _COPIES.setdefault(module, {})
    if device not in copies:
        copies[device] = copy.deepcopy(module).to(device)
    return copies[device]  # type: ignore[return-value]


def forget_copies(module: nn.Module) -> None:
    """For a module that has just changed."""
    _COPIES.pop(module, None)


def where_doubles_work(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64, which scores need. Their rows are worked on by the CPU."""
    return tensor if tensor.is_cpu or _has_doubles(tensor.device) else tensor.cpu()


@cache
def _has_doubles(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def cpu_by_default(door: Door) -> Door:
    """For a public function or class: `torch.set_default_device` must not move our bookkeeping."""
    if isinstance(door, type):
        for name, member in list(vars(door).items()):
            if isinstance(member, classmethod):
                setattr(door, name, classmethod(cpu_by_default(member.__func__)))
            elif isfunction(member) and (name.endswith("__") or not name.startswith("_")):
                setattr(door, name, cpu_by_default(member))
        return door

    @wraps(door)
    def on_cpu(*arguments: Any, **settings: Any) -> Any:
        if torch.empty(0).is_cpu:
            return door(*arguments, **settings)
        with torch.device("cpu"):
            return door(*arguments, **settings)

    return on_cpu  # type: ignore[return-value]
