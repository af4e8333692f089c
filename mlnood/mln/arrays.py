"""Small array tools that the parts of the network share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def constant(values: np.ndarray | Sequence[float], device: torch.device | str = "cpu") -> Tensor:
    """A tensor to keep, which autograd may use even if it was first wanted in inference mode."""
    with torch.inference_mode(False):
        return torch.as_tensor(np.asarray(values), device=device)


def starts(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of consecutive runs begins, then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def strides(shape: Sequence[int]) -> list[int]:
    """The step along each axis of a flattened array."""
    steps = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        steps[axis - 1] = steps[axis] * shape[axis]
    return steps


def nonzero(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The two indices of each cell that is not zero."""
    if not matrix.is_cpu:
        first, second = matrix.nonzero().T
        return first, second
    flat = np.flatnonzero(matrix.detach().numpy() != 0)  # many times as fast as torch's
    outer = flat // matrix.shape[1]
    return torch.from_numpy(outer), torch.from_numpy(flat - outer * matrix.shape[1])


@contextmanager
def gradients() -> Iterator[None]:
    """Turn autograd on for our own use, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
