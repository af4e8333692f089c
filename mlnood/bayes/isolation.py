"""Running Pyro, which keeps its state in globals, without leaving a mark on the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

from mlnood.checks import check_seed
from mlnood.mln.arrays import gradients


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
