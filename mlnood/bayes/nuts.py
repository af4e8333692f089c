"""The no-U-turn sampler (Hoffman and Gelman, 2014; multinomial form, Betancourt, 2017).

Pyro's kernel spends several times as long on each step's bookkeeping as the gradient takes here,
so this one works on plain arrays. The potential is close to that of a standard normal, whose
orbits are circles. So a step follows the circle exactly, and only the potential's departure from
the normal's is integrated numerically (split HMC; Shahbaba et al., 2014). The nearer the posterior
is to normal, the longer the steps, until one step reaches an independent draw.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlnood.bayes.potential import State

_MAX_DEPTH = 10  # how often a trajectory may double in length
_MAX_ENERGY_ERROR = 1000  # beyond this a trajectory has diverged, as in Stan and Pyro

QUARTER_TURN = math.pi / 2  # after which a normal has forgotten its start; no step is longer
_LONGEST_OF_THREE = 1.15  # three longer steps would mostly end at the start's mirror image


class _Point(NamedTuple):
    state: State
    momentum: np.ndarray
    force: np.ndarray  # the gradient of the potential, less that of a standard normal's


class _Flow(NamedTuple):
    """What one step does to each coordinate and its momentum."""

    kept: np.ndarray  # the share that each keeps of itself
    gained: np.ndarray  # of the momentum, by the coordinate
    lost: np.ndarray  # of the coordinate, by the momentum
    kick: np.ndarray  # of the force, at each end; it makes a step exact if the force is constant


class _Tree(NamedTuple):
    """A stretch of trajectory, and one position drawn from it."""

    first: _Point
    last: _Point
    momentum: np.ndarray  # summed over its points
    log_mass: float  # the log of their total probability, relative to the start's
    draw: _Point


class Nuts:
    """One chain's sampler. `diverged`, `acceptance` and `momentum` describe its last step."""

    def __init__(
        self,
        rng: np.random.Generator,
        step_size: float,
        target_accept: float,
        is_normal: np.ndarray,
        one_step_from: float = QUARTER_TURN,
    ) -> None:
        """Coordinates that `is_normal` does not mark move in straight lines, by plain leapfrog.

        If all are normal, a step size of `one_step_from` or more ends a trajectory in one step.
        """
        self._one_step_from = one_step_from
        self._is_normal, self._all_normal = is_normal.astype(float), bool(is_normal.all())
        self.step_size = step_size
        self.diverged = False
        self.acceptance = 0.0
        self.momentum = np.empty(0)
        self._rng = rng
        self._flows: dict[float, _Flow] = {}  # for a step each way in time
        self._target_accept = target_accept
        # The state of `tune`.
        self._tuning_steps = 0
        self._log_size_anchor = math.log(2 * step_size)
        self._mean_shortfall = 0.0
        self._mean_log_size = 0.0

    def step(self, potential: Callable[[np.ndarray], State], state: State) -> State:
        """The next state, drawn from a trajectory that doubles until it turns back."""
        momentum = self._rng.standard_normal(len(state.position))
        self._potential = potential
        self._start_energy = state.value + momentum.dot(momentum) / 2
        self._leapfrogs = 0
        self._total_acceptance = 0.0
        self.diverged = False
        if self.step_size not in self._flows:
            self._flows = {each: self._flow(each) for each in (self.step_size, -self.step_size)}

        start = _Point(state, momentum, state.gradient - self._is_normal * state.position)
        tree = _Tree(start, start, momentum, 0.0, start)
        time_step = self.step_size
        for depth in range(1 if self._needs_one_step else _MAX_DEPTH):
            if self._rng.random() < 0.5:  # go on from the other end, the other way in time
                tree = tree._replace(first=tree.last, last=tree.first)
                time_step = -time_step
            extension = self._grow(tree.last, time_step, depth)
            if extension is None:
                break
            earlier = tree
            tree = self._join(earlier, extension, favour_new=True)
            if _has_turned(earlier, extension, tree.momentum):
                break
        self.acceptance = self._total_acceptance / self._leapfrogs
        self.momentum = tree.draw.momentum
        return tree.draw.state

    @property
    def _needs_one_step(self) -> bool:
        """On a normal, going on past a quarter turn only leads to the start's mirror image."""
        return self._all_normal and self.step_size >= self._one_step_from

    def tune(self, final: bool) -> None:
        """Move the step size towards the target acceptance, by dual averaging.

        The `final` call settles on the average of the sizes that were tried.
        """
        self._tuning_steps += 1
        steps = self._tuning_steps
        shortfall = self._target_accept - self.acceptance
        self._mean_shortfall += (shortfall - self._mean_shortfall) / (steps + 10)
        log_size = self._log_size_anchor - 10 * math.sqrt(steps) * self._mean_shortfall
        if log_size > math.log(QUARTER_TURN):
            # Forget the surplus, or the size could not come down when the acceptance does.
            log_size = math.log(QUARTER_TURN)
            self._mean_shortfall = (self._log_size_anchor - log_size) / (10 * math.sqrt(steps))
        self._mean_log_size += (log_size - self._mean_log_size) * steps**-0.75
        self.step_size = math.exp(self._mean_log_size if final else log_size)
        if final and self._all_normal and not self._needs_one_step:
            self.step_size = min(self.step_size, _LONGEST_OF_THREE)

    def _flow(self, time_step: float) -> _Flow:
        def mixed(on_circle: float, on_line: float) -> np.ndarray:
            return on_line + self._is_normal * (on_circle - on_line)

        return _Flow(
            kept=mixed(math.cos(time_step), 1),
            gained=mixed(math.sin(time_step), time_step),
            lost=mixed(math.sin(time_step), 0),
            kick=mixed(math.tan(time_step / 2), time_step / 2),
        )

    def _grow(self, point: _Point, time_step: float, depth: int) -> _Tree | None:
        """The 2^depth points after `point`, or None if they diverge or turn back."""
        if depth == 0:
            return self._leapfrog(point, time_step)
        near = self._grow(point, time_step, depth - 1)
        if near is None:
            return None
        far = self._grow(near.last, time_step, depth - 1)
        if far is None:
            return None
        tree = self._join(near, far, favour_new=False)
        return None if _has_turned(near, far, tree.momentum) else tree

    def _leapfrog(self, point: _Point, time_step: float) -> _Tree | None:
        """The one point after `point`, or None if it diverges."""
        position = point.state.position
        kept, gained, lost, kick = self._flows[time_step]
        momentum = point.momentum - kick * point.force
        state = self._potential(kept * position + gained * momentum)
        force = state.gradient - self._is_normal * state.position
        momentum = kept * momentum - lost * position - kick * force
        energy_error = float(state.value + momentum.dot(momentum) / 2 - self._start_energy)
        self._leapfrogs += 1
        if not energy_error < _MAX_ENERGY_ERROR:  # so written that NaN diverges too
            self.diverged = True
            return None
        self._total_acceptance += math.exp(min(0.0, -energy_error))
        point = _Point(state, momentum, force)
        return _Tree(point, point, momentum, -energy_error, point)

    def _join(self, old: _Tree, new: _Tree, favour_new: bool) -> _Tree:
        """Both stretches as one, which keeps the draw of either in proportion to its mass.

        With `favour_new` the new draw is kept more often, so that the chain moves further.
        """
        log_ratio = new.log_mass - old.log_mass
        log_mass = max(old.log_mass, new.log_mass) + math.log1p(math.exp(-abs(log_ratio)))
        log_chance = min(0.0, log_ratio) if favour_new else new.log_mass - log_mass
        draw = new.draw if self._rng.random() < math.exp(log_chance) else old.draw
        return _Tree(old.first, new.last, old.momentum + new.momentum, log_mass, draw)


def _has_turned(near: _Tree, far: _Tree, total_momentum: np.ndarray) -> bool:
    """Whether two stretches, one after the other, make a U-turn."""
    if _opposed(near.first, far.last, total_momentum):
        return True
    if near.first is near.last:
        return False
    # On a round posterior a whole orbit looks like no turn, so each half is also tried with the
    # nearest point of the other, as Stan does.
    if _opposed(near.first, far.first, near.momentum + far.first.momentum):
        return True
    return _opposed(near.last, far.last, far.momentum + near.last.momentum)


def _opposed(one: _Point, other: _Point, total_momentum: np.ndarray) -> bool:
    """Whether either end of a stretch moves against the stretch as a whole."""
    return bool(one.momentum.dot(total_momentum) <= 0 or other.momentum.dot(total_momentum) <= 0)
