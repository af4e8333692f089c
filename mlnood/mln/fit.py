"""The most probable weights. The log-posterior is strictly concave, so there is one optimum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlnood.display import Records, Tabular
from mlnood.logic import Rule, Rules
from mlnood.mln.likelihood import Likelihood

# A rule that the data never breaks has no finite maximum-likelihood weight without a prior.
PRIOR_SCALE = 5.0

# Costs of a Hessian: worth one at every step, and worth one now and then.
_CHEAP, _AFFORDABLE = 3e7, 1e10
_CORNER = 1e-7  # the width over which a Laplace prior's corner is rounded

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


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
    weights = np.array([rule.weight or 0.0 for rule in rules], np.float64)
    free = np.flatnonzero([rule.weight is None for rule in rules])
    priors = [rules[index].prior for index in free.tolist()]
    loc = np.array([prior.loc if prior else 0 for prior in priors], np.float64)
    scale = np.array([prior.scale if prior else PRIOR_SCALE for prior in priors], np.float64)
    laplace = np.array([prior is not None and prior.kind == "laplace" for prior in priors], bool)

    def stiffness(x: np.ndarray) -> np.ndarray:
        """The curvature of a parabola that touches the prior's penalty from above."""
        return 1 / (scale * np.where(laplace, np.hypot(x - loc, _CORNER), scale))

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        weights[free] = x
        value, gradient = likelihood.evaluate(weights)
        distance = np.hypot(x - loc, _CORNER) / scale
        penalty = np.where(laplace, distance, distance**2 / 2).sum()
        return penalty - value, stiffness(x) * (x - loc) - gradient[free]

    def curvature(x: np.ndarray) -> np.ndarray:
        weights[free] = x
        return likelihood.curvature(weights)[np.ix_(free, free)] + np.diag(stiffness(x))

    counts = likelihood.counts
    start = np.where(laplace, loc + 0.1 * scale, loc)  # off the corner, which is slow to leave
    cost = max(likelihood.hessian_cost, len(free) ** 3 / 50)
    if not len(free):
        x, iterations, converged = start, 0, True
    elif laplace.any() or cost <= _CHEAP:
        x, iterations, converged = newton(objective, curvature, start)
    else:
        # A count's variance is near the count itself, or its complement if that is the rarer.
        false = counts.false[free]
        variance = np.where(false <= counts.rows, false * (1 - false / counts.rows), false)
        x, iterations, converged = _quasi_newton(
            objective,
            curvature if cost <= _AFFORDABLE else None,
            variance + 1 + stiffness(start),
            start,
        )
    weights[free] = x
    return FitResult(
        "exact" if likelihood.exact else "pseudo",
        converged,
        iterations,
        float(likelihood.evaluate(weights)[0]),
        counts.rows,
        counts.excluded,
        [rule.label for rule in rules],
        weights.tolist(),
        counts.false.astype(int).tolist(),
    )


def newton(
    objective: Objective, curvature: Callable[[np.ndarray], np.ndarray], x: np.ndarray
) -> tuple[np.ndarray, int, bool]:
    """Minimise a convex function by damped Newton steps: the minimiser, steps taken, success."""
    value, gradient = objective(x)
    for iteration in range(1, 501):
        hessian = curvature(x)
        # Rules that overlap, under a very wide prior, would leave it singular to rounding.
        step = -np.linalg.solve(hessian + np.diag(1e-13 * hessian.diagonal()), gradient)
        decrement = -gradient @ step  # the squared distance to the optimum, in standard errors
        if decrement < 1e-10:
            return x + step, iteration, True
        size = min(1.0, 10 / np.abs(step).max())  # no parabola holds over a longer step
        noise = 1e-13 * (1 + abs(value))
        while not (trial := objective(x + size * step))[0] <= value - size * decrement / 4 + noise:
            size /= 2
            if size < 1e-12:  # rounding hides any further gain
                return x, iteration, bool(decrement < 1e-4)
        x, (value, gradient) = x + size * step, trial
    return x, iteration, False


def _quasi_newton(
    objective: Objective,
    curvature: Callable[[np.ndarray], np.ndarray] | None,
    diagonal: np.ndarray,
    x: np.ndarray,
) -> tuple[np.ndarray, int, bool]:
    """Rounds of L-BFGS, each in coordinates where the curvature at its start is the identity.

    The first round, or the only one if no Hessian is affordable, uses a guess at the diagonal.
    That alone takes thousands of steps where rules overlap, since only the prior parts them.
    """
    from scipy import linalg, sparse
    from scipy.optimize import minimize

    def whitened(y: np.ndarray, origin: np.ndarray, basis: Any) -> tuple[float, np.ndarray]:
        value, gradient = objective(origin + basis @ y)
        return value, gradient @ basis

    basis, iterations = sparse.diags_array(diagonal**-0.5), 0
    options = {"maxcor": 50, "maxiter": 100 if curvature else 5000, "ftol": 0, "gtol": 1e-4}
    for _ in range(15):
        found = minimize(whitened, 0 * x, (x, basis), "L-BFGS-B", jac=True, options=options)
        x, iterations = x + basis @ found.x, iterations + found.nit
        if curvature is None or found.nit < options["maxiter"]:
            break
        basis = linalg.inv(linalg.cholesky(curvature(x)))
    return x, iterations, bool(np.abs(found.jac).max() < 1e-2)
