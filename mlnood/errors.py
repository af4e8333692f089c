"""What a user's mistake raises, and the wording that such messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class Error(Exception):
    """A mistake in the input. The message names the cause and is fit to show as it is."""


class RuleError(Error):
    """Rules or a query that cannot be read, or that cannot all hold."""


class DataError(Error, ValueError):
    """Data that is missing, misshapen or not finite."""


class SettingError(Error, ValueError):
    """An argument outside its range, or a call made before the fit that it needs."""


class FileError(Error):
    """A file that cannot be read or written, or that is damaged."""


class TooWideError(Error):
    """A question whose exact answer would need more memory than the stated limit."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message, or nothing if no known word is close."""
    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module}; in the mlnood checkout, run: pip install '.[{extra}]'"
        ) from error
