"""The no-U-turn sampler (Hoffman and Gelman, 2014; multinomial form, Betancourt, 2017).

Pyro's kernel spends several times as long on each step's bookkeeping as the gradient takes here,
so this one works on plain arrays. Its mass matrix is the identity: the potential is whitened.
"""

import math
from typing import NamedTuple

import numpy as np

from mlnood.mln.newton import Objective

MAX_DEPTH = 10
_DIVERGENT = 1000  # the error in energy, as in Stan and Pyro


class Point(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    gradient: np.ndarray


class Tree(NamedTuple):
    """A stretch of trajectory, and one position drawn from it."""

    first: Point
    last: Point
    momentum: np.ndarray  # summed over its points
    log_mass: float
    draw: np.ndarray


class Nuts:
    """After each `step`, `diverged`, `steps` and `acceptance` describe its trajectory."""

    def __init__(self, rng: np.random.Generator, step_size: float, target: float) -> None:
        self.rng, self.step_size, self.target = rng, step_size, target
        self.diverged, self.steps, self.acceptance = False, 0, 0.0
        self._anchor = math.log(2 * step_size)
        self._tuned, self._shortfall, self._average = 0, 0.0, 0.0

    def step(self, potential: Objective, position: np.ndarray) -> np.ndarray:
        value, gradient = potential(position)
        momentum = self.rng.standard_normal(len(position))
        self._potential, self._energy = potential, value + momentum @ momentum / 2
        self.diverged, self.steps, self.acceptance = False, 0, 0.0
        start = Point(position, momentum, gradient)
        tree, size = Tree(start, start, momentum, 0.0, position), self.step_size
        for depth in range(MAX_DEPTH):
            if self.rng.random() < 0.5:
                tree, size = tree._replace(first=tree.last, last=tree.first), -size
            if (new := self._grow(tree.last, size, depth)) is None:
                break
            old, tree = tree, self._join(tree, new, favour_new=True)
            if _turned(old, new, tree.momentum):
                break
        self.acceptance /= self.steps
        return tree.draw

    def tune(self, final: bool) -> None:
        """Move the step size towards the target acceptance, by dual averaging."""
        self._tuned = t = self._tuned + 1
        self._shortfall += (self.target - self.acceptance - self._shortfall) / (t + 10)
        log_size = self._anchor - 10 * math.sqrt(t) * self._shortfall
        self._average += (log_size - self._average) * t**-0.75
        self.step_size = math.exp(self._average if final else log_size)

    def _grow(self, point: Point, size: float, depth: int) -> Tree | None:
        """The 2^depth points after `point`, unless they diverge or turn back."""
        if not depth:
            return self._leapfrog(point, size)
        if (near := self._grow(point, size, depth - 1)) is None:
            return None
        if (far := self._grow(near.last, size, depth - 1)) is None:
            return None
        tree = self._join(near, far, favour_new=False)
        return None if _turned(near, far, tree.momentum) else tree

    def _leapfrog(self, point: Point, size: float) -> Tree | None:
        momentum = point.momentum - size / 2 * point.gradient
        position = point.position + size * momentum
        value, gradient = self._potential(position)
        momentum -= size / 2 * gradient
        error = float(value + momentum @ momentum / 2 - self._energy)
        self.steps += 1
        if not error < _DIVERGENT:  # true of NaN too
            self.diverged = True
            return None
        self.acceptance += math.exp(min(0.0, -error))
        point = Point(position, momentum, gradient)
        return Tree(point, point, momentum, -error, position)

    def _join(self, old: Tree, new: Tree, favour_new: bool) -> Tree:
        gap = new.log_mass - old.log_mass
        total = max(old.log_mass, new.log_mass) + math.log1p(math.exp(-abs(gap)))
        chance = math.exp(min(0.0, gap) if favour_new else new.log_mass - total)
        draw = new.draw if self.rng.random() < chance else old.draw
        return Tree(old.first, new.last, old.momentum + new.momentum, total, draw)


def _turned(near: Tree, far: Tree, momentum: np.ndarray) -> bool:
    if near.first is near.last:
        return _opposed(near.first, far.last, momentum)
    # On a round posterior a whole orbit looks like no turn, so each half is also tried with the
    # nearest point of the other, as Stan does.
    return (
        _opposed(near.first, far.last, momentum)
        or _opposed(near.first, far.first, near.momentum + far.first.momentum)
        or _opposed(near.last, far.last, far.momentum + near.last.momentum)
    )


def _opposed(one: Point, other: Point, momentum: np.ndarray) -> bool:
    return bool(one.momentum.dot(momentum) <= 0 or other.momentum.dot(momentum) <= 0)
