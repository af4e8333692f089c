"""Online RTL: refine each batch by the regression on every row seen so far."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from mlnood import storage
from mlnood.checks import check_count, check_number
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.linalg import add_product, library, native
from mlnood.testtime.batch import check_width, checked, checked_features
from mlnood.testtime.gram import Gram, Linear, cholesky_root

RIDGE = 1e-12  # on the correlation matrix, so that a direction with no rows yet can gain some


class OnlineRTL:
    """RTL on a stream. With `half_life`, a row's weight halves each time that many rows follow.

    The sums are the only lasting state. A small batch moves the line by square-root recursive
    least squares, in O(d²) a row; the root is rebuilt from the sums at intervals that keep this
    cost, so its rounding errors never add up.
    """

    def __init__(self, half_life: float | None = None) -> None:
        if half_life is not None:
            check_number("half_life, in rows,", half_life, at_least=1)
        self.half_life = None if half_life is None else float(half_life)
        self.rows = 0
        self._gram: Gram | None = None
        self._root: Tensor | None = None  # W, with W Wᵀ the inverse of the features' scatter
        self._slope = torch.empty(0)
        self._rebuild_at = 0.0

    def update(self, features: Any, scores: Any) -> Tensor:
        """Take in a batch of any size and return its refined scores."""
        z, s = checked(features, scores)
        gram = self._gram or Gram.empty(z.shape[1], z.device)
        check_width(z.shape[1], gram.width, "the earlier ones")
        if not len(z):
            return s.clone()
        device, z, s = z.device, z.to(gram.mean.device), s.to(gram.mean.device)

        weights, fading = None, 1.0
        if self.half_life is not None:
            ages = torch.arange(len(z) - 1, -1, -1, dtype=torch.float64, device=z.device)
            weights, fading = 0.5 ** (ages / self.half_life), 0.5 ** (len(z) / self.half_life)
            gram.fade(fading)
        self.rows += len(z)

        if 8 * len(z) > max(gram.width, 8):  # a fresh solve now costs less than the update
            self._gram, self._root = gram + Gram.of(z, s, weights), None
            return self._gram.solve()(z).to(device)
        self._gram = gram
        if not self._step(gram.add(z, s, weights), fading):
            self._rebuild(gram)
        return gram.line(self._slope)(z).to(device)

    def update_in_batches(self, features: Any, scores: Any, size: int) -> Tensor:
        """The refined scores that these rows get if they arrive `size` at a time."""
        check_count("the batch size", size)
        z, s = checked(features, scores)
        return torch.cat(list(map(self.update, z.split(size), s.split(size))))

    def _step(self, block: Tensor, fading: float) -> bool:
        """Update the root and slope for new centred rows, unless a rebuild is due or safer."""
        if self._root is None or self.rows >= self._rebuild_at:
            return False
        rows, root, slope = native(block), native(self._root), native(self._slope)
        if fading < 1:
            root /= math.sqrt(fading)
        whitened = rows[:, :-1] @ root
        if abs(whitened).max() > 1e9:  # the update would cancel too many digits
            return False
        axes, sizes, mixing = library(root).linalg.svd(whitened.T, full_matrices=False)
        moved, growth = root @ axes, 1 + sizes**2
        surprise = mixing @ (rows[:, -1] - rows[:, :-1] @ slope)
        slope += moved @ (surprise * sizes / growth)
        add_product(self._root, moved * (growth**-0.5 - 1), axes.T)
        return True

    def _rebuild(self, gram: Gram) -> None:
        matrix, factors = gram.correlation()
        self._root, self._slope = None, torch.zeros_like(factors)
        if not factors.any():  # every row so far is the same
            return
        matrix.diagonal().mul_(factors > 0).add_(RIDGE * max(1, gram.width / 64))
        factors = factors.where(factors > 0, factors[factors > 0].median())
        self._root = cholesky_root(matrix, factors)
        for _ in range(2):  # the second round takes out the ridge's bias
            unexplained = gram.scatter[:-1, -1] - gram.scatter[:-1, :-1] @ self._slope
            self._slope = self._slope + self._root @ (unexplained @ self._root)
        self._rebuild_at = self.rows + min(max(gram.width, 256), 8 * (self.half_life or math.inf))

    @property
    def line(self) -> Linear:
        """The offline regression on all rows so far: `.coefficients` and `.intercept`."""
        if self._gram is None:
            raise SettingError("this OnlineRTL has seen no rows yet; call update first")
        return self._gram.solve()

    @property
    def coefficients(self) -> Tensor:
        return self.line.coefficients

    @property
    def intercept(self) -> float:
        return self.line.intercept

    def predict(self, features: Any) -> Tensor:
        """Refined scores of rows that are not to be learned from."""
        z, line = checked_features(features), self.line
        check_width(z.shape[1], len(line.coefficients), "the earlier ones")
        return line(z)

    def merge(self, other: "OnlineRTL") -> "OnlineRTL":
        """A new state that has seen the rows of both, which stay as they are. Also `a + b`."""
        if other.half_life != self.half_life:
            raise SettingError(
                f"cannot merge states with half-lives {self.half_life} and {other.half_life}"
            )
        merged = OnlineRTL(self.half_life)
        merged.rows = self.rows + other.rows
        if grams := [gram for gram in (self._gram, other._gram) if gram]:
            merged._gram = sum(grams, Gram.empty(grams[0].width, grams[0].mean.device))
        return merged

    __add__ = merge

    def state(self) -> dict[str, Any]:
        gram = self._gram.state() if self._gram else None
        return {"half_life": self.half_life, "rows": self.rows, "gram": gram}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        online = cls(state["half_life"])
        online.rows = int(state["rows"])
        online._gram = Gram.from_state(state["gram"]) if state["gram"] else None
        return online

    def save(self, path: PathLike) -> None:
        storage.save(path, "online RTL state", self.state())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with storage.opened(path, "online RTL state") as state:
            return cls.from_state(state)

    def __repr__(self) -> str:
        return f"<OnlineRTL: {self.rows:,} rows seen, half_life={self.half_life}>"
