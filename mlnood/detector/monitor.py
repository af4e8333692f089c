"""Watching a stream for as long as it runs, with a stated chance of ever raising a false alarm.

The monitor gambles. At each level it bets that rows will cross more often than the calibration
rows allow. If the stream is like them, no such bet is favourable, and by Ville's inequality the
gambler's wealth ever grows k-fold with a chance of at most 1/k. Part of the starting wealth is held
back for each later row, so a change after a long calm is caught almost as soon as an early one.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood import storage
from mlnood.checks import check_number, check_rate
from mlnood.data import Table
from mlnood.detector import runs
from mlnood.detector.fitted import Fitted
from mlnood.detector.levels import SCORE
from mlnood.devices import cpu_by_default
from mlnood.display import Records, Tabular
from mlnood.errors import FileError
from mlnood.files import PathLike
from mlnood.memory import blocks

_STAKES = np.array([0.01, 0.05, 0.25, 0.75])[:, None]  # shares of a bet's wealth, put on each row
_HALF_INVESTED = 1000  # rows, after which half of the starting wealth is still held back
_ROUND = 16  # rows that are bet on together
_WARM_UP = 100  # rows; fewer cannot show whether the stream comes in runs
_REMEMBERED = 1024  # rows, from which the length of the runs is measured
_MEASURED_EVERY = 256  # rows of a large batch


@cpu_by_default
class Monitor(Tabular):
    """True once the stream has left the calibration. Make one with `Detector.monitor`."""

    def __init__(self, fitted: Fitted, alpha: float, run_length: float | None) -> None:
        from scipy.special import betaincinv

        check_rate("the chance of a false alarm, alpha,", alpha)
        if run_length is not None:
            check_number("run_length", run_length, at_least=1)
        self._fitted, self._levels = fitted, fitted.levels
        self.alpha, self._given_run_length = alpha, run_length

        # Half of alpha covers the calibration's own luck: these are Clopper and Pearson's bounds
        # on how often an in-distribution row crosses each level. The other half is the gambler's.
        levels, rows = len(self._levels.share), self._levels.rows
        crossings = self._levels.share * rows
        bounds = betaincinv(crossings + 1, (rows - crossings).clip(1e-9), 1 - alpha / 2 / levels)
        self._log_win = np.log(1 - _STAKES + _STAKES / bounds)
        self._log_loss = np.log(1 - _STAKES)

        self.rows = 0  # seen so far
        self.alarm_row: int | None = None  # how many had been seen when the alarm was raised
        self.run_length = run_length or 1.0
        self._log_wealth = np.full(self._log_win.shape, -np.inf)  # (stakes, levels)
        self._waiting = np.zeros((levels, 0), bool)  # the crossings of rows not yet bet on
        self._sketches = torch.zeros(0, runs.SKETCH_WIDTH)  # of the latest rows

    def update(self, data: Any) -> bool:
        """Take the stream's next rows, in order. Refused data leaves the monitor as it was."""
        fitted, levels = self._fitted, self._levels

        def observe(chunk: Table) -> tuple[np.ndarray, Tensor]:
            evidence = fitted.door.read(chunk)
            scored = fitted.score_chunk(chunk, evidence).cpu()
            return levels.crossed(scored), runs.sketch(evidence, fitted.door)

        chunks = fitted.door.open(data).map(observe, fitted.door.layout.chunk_rows, "monitoring")
        before = dict(vars(self))
        try:
            for crossed, sketches in chunks:
                for rows in blocks(len(sketches), _MEASURED_EVERY):
                    self._take(crossed[:, rows], sketches[rows])
        except BaseException:
            vars(self).update(before)
            raise
        return self.drifted

    def _take(self, crossed: np.ndarray, sketches: Tensor) -> None:
        self.rows += len(sketches)
        if self.drifted:  # the wealth stays as it was, since it says which part moved
            return
        self._sketches = torch.cat([self._sketches, sketches])[-_REMEMBERED:]
        self._waiting = np.concatenate([self._waiting, crossed], axis=1)
        if self._given_run_length is None:
            if self.rows < _WARM_UP:
                return
            self.run_length = runs.run_length(self._sketches)
        while self._waiting.size and not self.drifted:
            rows_before = self.rows - self._waiting.shape[1]
            self._bet(self._waiting[:, :_ROUND], rows_before)
            self._waiting = self._waiting[:, _ROUND:]

    def _bet(self, crossed: np.ndarray, rows_before: int) -> None:
        rows, wins = crossed.shape[1], crossed.sum(1)
        invested = _held_back(rows_before) - _held_back(rows_before + rows)
        log_gain = wins * self._log_win + (rows - wins) * self._log_loss
        # A run of similar rows is one observation, so each of its rows gets a share of one bet.
        log_gain /= self.run_length
        self._log_wealth = np.logaddexp(self._log_wealth, np.log(invested)) + log_gain
        if self._wealth().mean() >= 2 / self.alpha:
            self.alarm_row = rows_before + rows

    def _wealth(self) -> np.ndarray:
        """For each level, as a multiple of its starting wealth."""
        return np.exp(self._log_wealth).mean(0)

    # What it has found

    @property
    def settings(self) -> dict[str, Any]:
        """As `Detector.monitor` took them."""
        return {"alpha": self.alpha, "run_length": self._given_run_length}

    @property
    def drifted(self) -> bool:
        return self.alarm_row is not None

    def __bool__(self) -> bool:
        return self.drifted

    @property
    def moved(self) -> str | None:
        """The part with the most evidence of a change; None before the alarm."""
        return str(self._strongest()["part"]) if self.drifted else None

    def _strongest(self) -> dict[str, Any]:
        parts = [record for record in self.records() if record["part"] != SCORE]
        return dict(max(parts or self.records(), key=lambda record: record["evidence"]))

    def records(self) -> Records:
        """`evidence` is the factor by which the bets on that part have grown: an e-value."""
        wealth, records = self._wealth(), []
        for name, levels in self._levels.by_part().items():
            richest = levels[wealth[levels].argmax()]
            direction = "up" if self._levels.sign[richest] > 0 else "down"
            evidence = float(wealth[levels].mean())
            records.append({"part": name, "direction": direction, "evidence": evidence})
        return records

    def notes(self) -> list[str]:
        if self.drifted:
            strongest = self._strongest()
            notes = [
                f"The stream had left the calibration by row {self.alarm_row:,} of {self.rows:,}: "
                f"'{strongest['part']}' moved {strongest['direction']}. If its rows are in "
                "distribution, calibrate on rows like them and start a new monitor."
            ]
        elif self._waiting.size:
            notes = [f"{self.rows:,} rows so far; the monitor judges from row {_WARM_UP} on."]
        else:
            notes = [f"No sign in {self.rows:,} rows that the stream has left the calibration."]
        if self.run_length >= 2:
            notes.append(f"Its rows come in runs: about {self.run_length:.0f} count as one.")
        return [*notes, f"The chance of ever raising a false alarm is at most {self.alpha:g}."]

    def to_dict(self) -> dict[str, Any]:
        names = ("drifted", "moved", "rows", "alarm_row", "alpha", "run_length")
        return {name: getattr(self, name) for name in names} | super().to_dict()

    # Files

    def save(self, path: PathLike) -> None:
        """Write all that it needs to go on after a restart, except the detector."""
        state = {
            "heights": self._levels.height,
            "settings": self.settings,
            "run_length": self.run_length,
            "rows": self.rows,
            "alarm_row": self.alarm_row,
            "log_wealth": self._log_wealth,
            "waiting": self._waiting,
            "sketches": self._sketches,
        }
        storage.save(path, "monitor", state)

    @classmethod
    def resumed(cls, fitted: Fitted, path: PathLike) -> "Monitor":
        with storage.opened(path, "monitor") as state:
            if not np.array_equal(state["heights"].numpy(), fitted.levels.height):
                raise FileError(
                    f"{path} was watching for another detector, or for this one before it was "
                    "calibrated again: start a new monitor"
                )
            monitor = cls(fitted, **state["settings"])
            monitor.rows, monitor.alarm_row = int(state["rows"]), state["alarm_row"]
            monitor.run_length = float(state["run_length"])
            monitor._log_wealth = state["log_wealth"].numpy().reshape(monitor._log_wealth.shape)
            monitor._waiting = np.concatenate([monitor._waiting, state["waiting"].numpy()], axis=1)
            monitor._sketches = torch.cat([monitor._sketches, state["sketches"]])
        return monitor


def _held_back(rows: int) -> float:
    """The share of the starting wealth that is not yet invested after so many rows."""
    return _HALF_INVESTED / (_HALF_INVESTED + rows)
