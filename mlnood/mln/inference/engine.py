"""What an engine is asked, and what it answers.

An engine holds a ground model and its rules' weights. A question comes as `unary`, the
log-potential of each value, (values, columns), and `world`, the value of each atom that those
favour, (atoms, columns). A value that the evidence rules out has the potential −IMPOSSIBLE.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.mln.arrays import constant
from mlnood.mln.inference.ground_model import GroundModel

RULED_OUT = -1e29  # any log-potential below this stands for minus infinity
TOLERANCE = 0.02  # the largest error of a marginal that still counts as trustworthy


class Answer(NamedTuple):
    marginals: Tensor  # (values, columns)
    best: Tensor  # the most probable world, (atoms, columns)
    consistent: Tensor  # (columns,): whether a world agrees with the evidence and the hard rules
    error: Tensor  # (columns,): how far any marginal may be from the truth


class Engine(ABC):
    name: str
    exact: bool

    def __init__(self, model: GroundModel, weights: np.ndarray) -> None:
        self.model, self.weights = model, weights

    @abstractmethod
    def solve(self, unary: Tensor, world: Tensor, seed: int, needs_best: bool = True) -> Answer:
        """Without `needs_best`, the answer may hold any world."""

    @abstractmethod
    def sample(self, unary: Tensor, world: Tensor, count: int, seed: int) -> tuple[Tensor, float]:
        """Worlds, (atoms, count), for a question of one column; and the error of its marginals."""


class ExactEngine(Engine):
    exact = True

    @abstractmethod
    def log_sum(self, unary: Tensor, world: Tensor) -> Tensor:
        """log Σ exp(unary − Σ w v) over all worlds, (columns,)."""

    @abstractmethod
    def marginals(self, unary: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
        """The marginals, and whether each column is consistent."""

    @abstractmethod
    def best_world(self, unary: Tensor, world: Tensor) -> Tensor: ...

    @abstractmethod
    def draw(self, unary: Tensor, world: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Independent worlds, (atoms, count)."""

    def solve(self, unary: Tensor, world: Tensor, seed: int, needs_best: bool = True) -> Answer:
        marginals, consistent = self.marginals(unary, world)
        best = self._best_given(marginals, unary, world) if needs_best else world.clone()
        return Answer(marginals, best, consistent, torch.zeros(len(consistent)))

    def _best_given(self, marginals: Tensor, unary: Tensor, world: Tensor) -> Tensor:
        """The best worlds, with a search only where the marginals do not prove `world` best."""
        # If its atoms' doubts add up to less than a half, so does the mass of all other worlds.
        positions = world + constant(self.model.first_value[:-1, None])
        doubt = len(world) - marginals.gather(0, positions).sum(0)
        unsure = (doubt > 0.49).nonzero()[:, 0]
        if len(unsure) > len(doubt) / 2:  # picking them out would cost more than it saves
            return self.best_world(unary, world)
        best = world.clone()
        if len(unsure):
            best[:, unsure] = self.best_world(unary[:, unsure], world[:, unsure])
        return best

    def sample(self, unary: Tensor, world: Tensor, count: int, seed: int) -> tuple[Tensor, float]:
        generator = torch.Generator().manual_seed(seed)
        return self.draw(unary, world, count, generator), 0.0


def first_best(options: Tensor) -> Tensor:
    """The index of the largest along the first axis."""
    if len(options) == 2:  # several times as fast
        return (options[1] > options[0]).long()
    return options.max(0).indices
