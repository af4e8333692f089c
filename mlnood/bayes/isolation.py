"""Running Pyro, which keeps its state in globals, without leaving a mark on the caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import pyro
import torch

from mlnood.errors import SettingError
from mlnood.mln.arrays import gradients


def check_seed(seed: object) -> None:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 1 << 63:
        raise SettingError(f"the seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """An empty parameter store, a seeded CPU generator, autograd on, and no outer Pyro handler."""
    check_seed(seed)
    with (
        torch.random.fork_rng(devices=[]),
        pyro.get_param_store().scope(),
        pyro.poutine.block(),
        pyro.validation_enabled(False),
        gradients(),
    ):
        torch.default_generator.manual_seed(int(seed))
        yield
