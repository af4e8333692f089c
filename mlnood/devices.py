"""Fitted modules stay on the CPU. Rows on another device are scored by a copy that lives there."""

import copy
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)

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
