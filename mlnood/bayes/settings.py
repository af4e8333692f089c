"""How a posterior is to be drawn."""

from dataclasses import dataclass

from mlnood.checks import check_choice, check_count, check_number, check_rate, check_seed
from mlnood.errors import SettingError

METHODS = ("nuts", "svi", "laplace")
DRAWS = 1000  # that each chain takes at a time, when the caller names no number
MAX_NUMBERS = 1 << 27  # in one array of draws: a gibibyte


@dataclass(frozen=True)
class Settings:
    """Checked. `posterior` says what each means."""

    seed: int
    method: str
    chains: int
    draws: int | None
    warmup: int
    target_accept: float
    workers: int | None
    steps: int
    threshold: float

    def __post_init__(self) -> None:
        check_seed(self.seed)
        check_choice("method", self.method, METHODS)
        check_count("chains", self.chains)
        if self.draws is not None:
            check_count("draws", self.draws, at_least=10)
        check_count("warm-up draws", self.warmup, at_least=10)
        if self.workers is not None:
            check_count("workers", self.workers)
        check_count("steps", self.steps)
        check_rate("the target acceptance", self.target_accept)
        check_number("the threshold", self.threshold, at_least=0)

    def check_size(self, weights: int) -> None:
        if self.chains * (self.draws or DRAWS) * weights > MAX_NUMBERS:
            raise SettingError(
                f"chains × draws × weights may be at most {MAX_NUMBERS:,}, "
                f"and there are {weights:,} weights"
            )
