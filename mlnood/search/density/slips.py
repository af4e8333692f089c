"""Values that look like slips of the keyboard: rare, and spelt nearly as a common one is."""

import re
from difflib import get_close_matches

import numpy as np

from mlnood.schema import Concept
from mlnood.search.density.columns import Column, most_common

_MOST_ROWS = 10  # in which one slip occurs
_COMMONER = 5  # times, at least, is the value that was meant
_ALIKE = 0.7  # the share of characters that match
_SHORTEST = 5  # characters; shorter words are alike by chance
_MOST_COMMON = 100  # values that may have been meant


def slip_energies(column: Column, counts: np.ndarray) -> np.ndarray:
    """What to add to each value's energy: a slip is rarer again, by as much as it is already.

    The model then describes the table as it was meant, so that inference repairs such cells.
    """
    energies = np.zeros(column.size)
    if not isinstance(column.declared, Concept) or column.declared.boolean:
        return energies
    words = [str(value) for value in column.declared.values]
    common = most_common(counts, _MOST_COMMON)
    for value in np.flatnonzero(counts <= min(_MOST_ROWS, counts.max() / _COMMONER)):
        word, rows = words[value], max(counts[value], 1)
        if len(word) < _SHORTEST or word.isdecimal():
            continue
        meant = {
            words[other]: counts[other]
            for other in common[counts[common] >= _COMMONER * rows]
            if _could_be_slip(word, words[other])
        }
        for match in get_close_matches(word, list(meant), 1, _ALIKE):
            energies[value] = np.log(meant[match] / rows)
    return energies


def _could_be_slip(word: str, meant: str) -> bool:
    """A word that differs only in its digits is another size, year or code."""
    is_as_long = abs(len(word) - len(meant)) <= 1
    return is_as_long and re.sub(r"\d+", "0", word) != re.sub(r"\d+", "0", meant)
