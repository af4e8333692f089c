"""The most probable weights. The log-posterior is strictly concave, so there is one optimum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlnood.display import Records, Tabular
from mlnood.logic import Prior, Rule, Rules
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.newton import Curvature, Objective, newton

# A rule that the data never breaks has no finite maximum-likelihood weight without a prior.
PRIOR_SCALE = 5.0

# Costs of a Hessian: worth one at every step, and worth one now and then.
_CHEAP, _AFFORDABLE = 3e7, 1e10
_CORNER = 1e-7  # the width over which a Laplace prior's corner is rounded


@dataclass(frozen=True, repr=False)
class FitResult(Tabular):
    """The weights, and how the fit ended."""

    method: str  # "exact" or "pseudo"
    converged: bool
    iterations: int
    log_likelihood: float
    rows: int
    excluded: int  # rows that break a hard rule or lack a concept
    labels: list[str]
    weights: list[float]
    broken: list[int]  # false groundings in the data

    def records(self) -> Records:
        return [
            {"rule": label, "weight": "hard" if np.isinf(weight) else weight, "broken": broken}
            for label, weight, broken in zip(self.labels, self.weights, self.broken, strict=True)
        ]

    def notes(self) -> list[str]:
        how = "exact likelihood" if self.method == "exact" else "pseudo-likelihood (approximate)"
        end = "converged in" if self.converged else "did NOT converge in"
        notes = [f"Fitted to {self.rows:,} rows by {how}; {end} {self.iterations} steps."]
        if self.excluded:
            notes.append(
                f"Left out {self.excluded:,} rows that break a hard rule or lack a concept."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        names = ("method", "converged", "iterations", "log_likelihood", "rows", "excluded")
        return {name: getattr(self, name) for name in names} | super().to_dict()


def maximise(rules: Rules | Sequence[Rule], likelihood: Likelihood) -> FitResult:
    """Fit the weights that the rules leave open."""
    problem = _Problem(rules, likelihood)
    free_weights, iterations, converged = problem.solve()
    weights, counts = problem.all_weights(free_weights), likelihood.counts
    return FitResult(
        method="exact" if likelihood.exact else "pseudo",
        converged=converged,
        iterations=iterations,
        log_likelihood=float(likelihood.evaluate(weights)[0]),
        rows=counts.rows,
        excluded=counts.excluded,
        labels=[rule.label for rule in rules],
        weights=weights.tolist(),
        broken=counts.false.astype(int).tolist(),
    )


class _Problem:
    """Minus the log-posterior, as a function of the free weights."""

    def __init__(self, rules: Rules | Sequence[Rule], likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.fixed = np.array([rule.weight or 0.0 for rule in rules], np.float64)
        self.free = np.flatnonzero([rule.weight is None for rule in rules])
        default = Prior("normal", 0, PRIOR_SCALE)
        priors = [rule.prior or default for rule in rules if rule.weight is None]
        self.loc = np.array([prior.loc for prior in priors], np.float64)
        self.scale = np.array([prior.scale for prior in priors], np.float64)
        self.laplace = np.array([prior.kind == "laplace" for prior in priors], bool)

    def solve(self) -> tuple[np.ndarray, int, bool]:
        """The minimiser, the steps taken, and whether they converged."""
        start = self.loc + 0.1 * self.scale * self.laplace  # off the corner, which is slow to leave
        if not len(start):
            return start, 0, True
        cost = max(self.likelihood.hessian_cost, len(start) ** 3 / 50)
        if self.laplace.any() or cost <= _CHEAP:
            found = newton(self.objective, self.curvature, start)
            return found.point, found.steps, found.converged
        curvature = self.curvature if cost <= _AFFORDABLE else None
        return _quasi_newton(self.objective, curvature, self._rough_diagonal(start), start)

    def all_weights(self, free_weights: np.ndarray) -> np.ndarray:
        weights = self.fixed.copy()
        weights[self.free] = free_weights
        return weights

    def objective(self, free_weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.likelihood.evaluate(self.all_weights(free_weights))
        offset = free_weights - self.loc
        distance = np.hypot(offset, _CORNER) / self.scale
        penalty = np.where(self.laplace, distance, distance**2 / 2).sum()
        return penalty - value, self._stiffness(free_weights) * offset - gradient[self.free]

    def curvature(self, free_weights: np.ndarray) -> np.ndarray:
        of_likelihood = self.likelihood.curvature(self.all_weights(free_weights))
        of_prior = np.diag(self._stiffness(free_weights))
        return of_likelihood[self.free][:, self.free] + of_prior

    def _stiffness(self, free_weights: np.ndarray) -> np.ndarray:
        """The curvature of a parabola that touches the prior's penalty from above."""
        width = np.where(self.laplace, np.hypot(free_weights - self.loc, _CORNER), self.scale)
        return 1 / (self.scale * width)

    def _rough_diagonal(self, free_weights: np.ndarray) -> np.ndarray:
        """A count's variance is near the count itself, or its complement if that is the rarer."""
        counts = self.likelihood.counts
        false = counts.false[self.free]
        variance = np.where(false <= counts.rows, false * (1 - false / counts.rows), false)
        return variance + 1 + self._stiffness(free_weights)


def _quasi_newton(
    objective: Objective, curvature: Curvature | None, diagonal: np.ndarray, point: np.ndarray
) -> tuple[np.ndarray, int, bool]:
    """Rounds of L-BFGS, each in coordinates where the curvature at its start is the identity.

    The first round, or the only one if no Hessian is affordable, uses a guess at the diagonal.
    That alone takes thousands of steps where rules overlap, since only the prior parts them.
    """
    from scipy import linalg, sparse
    from scipy.optimize import minimize

    def whitened(move: np.ndarray, origin: np.ndarray, basis: Any) -> tuple[float, np.ndarray]:
        value, gradient = objective(origin + basis @ move)
        return value, gradient @ basis

    basis, iterations = sparse.diags_array(diagonal**-0.5), 0
    options = {"maxcor": 50, "maxiter": 100 if curvature else 5000, "ftol": 0, "gtol": 1e-4}
    for _ in range(15):
        no_move = np.zeros_like(point)
        found = minimize(whitened, no_move, (point, basis), "L-BFGS-B", jac=True, options=options)
        point = point + basis @ found.x
        iterations += found.nit
        if curvature is None or found.nit < options["maxiter"]:
            break
        basis = linalg.inv(linalg.cholesky(curvature(point)))
    return point, iterations, bool(np.abs(found.jac).max() < 1e-2)
