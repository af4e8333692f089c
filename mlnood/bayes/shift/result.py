"""What `shift_posterior` returns."""

from dataclasses import dataclass
from statistics import NormalDist

from torch import Tensor

from mlnood.bayes.draws import central_quantiles
from mlnood.display import Records, Tabular


@dataclass(frozen=True, repr=False)
class ShiftPosterior(Tabular):
    """Each tensor has one number for each row. Shifts and scales are in the scores' units."""

    scores: Tensor  # refined: the posterior mean of the regression of s − γ on the features
    deviation: Tensor  # its posterior standard deviation
    shift: Tensor  # the posterior mean of γ
    shift_probability: Tensor  # that γ is not zero
    mode: Tensor | None  # Laplace prior only: the most probable γ, the Lasso's at λ = noise²/scale
    prior: str
    noise: float
    scale: float
    unit_length: bool  # whether Z was the features scaled to unit length
    converged: bool  # whether every optimisation behind these figures did

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each refined score's central credible interval."""
        _, upper = central_quantiles(level)
        half_width = NormalDist().inv_cdf(upper) * self.deviation
        return self.scores - half_width, self.scores + half_width

    def records(self) -> Records:
        return [
            {
                "prior": self.prior,
                "rows": len(self.scores),
                "probably shifted": int((self.shift_probability > 0.5).sum()),
                "noise": self.noise,
                "scale": self.scale,
            }
        ]

    def notes(self) -> list[str]:
        return [] if self.converged else ["The fit did not converge; do not trust these figures."]
