"""Checks of the settings that users pass. Each refusal says what would have been accepted."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from mlnood.errors import SettingError, did_you_mean


def check_choice(what: str, given: object, known: Collection[str]) -> None:
    """Refuse a setting that is not one of `known`, listing them."""
    if not isinstance(given, str) or given not in known:
        hint = did_you_mean(str(given), known)
        raise SettingError(f"unknown {what} {given!r} (choose from {', '.join(known)}){hint}")


def check_number(
    what: str,
    given: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
    whole: bool = False,
) -> None:
    """Refuse a setting that is not a finite number within the bounds."""
    if isinstance(given, Integral if whole else Real):
        number: Any = given
        if above < number < below and at_least <= number <= at_most:
            return
    kind = "a whole number" if whole else "a number"
    bounds = _in_words(at_least, above, at_most, below)
    raise SettingError(f"{what} must be {kind}{bounds}, not {given!r}")


def check_count(what: str, given: Any, at_least: int = 1, at_most: float = math.inf) -> None:
    """Refuse a setting that is not a whole number within the bounds."""
    check_number(what, given, at_least=at_least, at_most=at_most, whole=True)


def check_rate(what: str, given: Any) -> None:
    """Refuse a setting, such as a false-alarm rate, that is not strictly between 0 and 1."""
    check_number(what, given, above=0, below=1)


def check_seed(given: Any) -> None:
    check_count("the seed", given, at_least=0, at_most=2**63 - 1)


def _in_words(at_least: float, above: float, at_most: float, below: float) -> str:
    if math.isfinite(above) and math.isfinite(below):
        return f" between {above} and {below}"
    if math.isfinite(at_least) and math.isfinite(at_most):
        return f" from {at_least} to {at_most}"
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    stated = [f"{words} {bound}" for words, bound in bounds.items() if math.isfinite(bound)]
    return ", " + " and ".join(stated) if stated else ""
