"""Column names: what a suffix means, and which flat columns make up which array."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.schema import Concept, Value

PREDICTED = re.compile(r"(.+?)_(logits|probs)(?:_(.+))?", re.DOTALL)
NUMERIC = re.compile(r".+_(logits|probs)(_.+)?|features(_\d+)?|.+_score", re.DOTALL)
_ANNOTATION = re.compile(r".+_(labels|mask)(_.+)?", re.DOTALL)
INTEGER = re.compile(r"[+-]?\d{1,18}(?:\.0*)?")

_TRUTH = {
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], 0),
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], 1),
}


def fold(name: Any) -> str:
    return str(name).strip().casefold()


def column_name(key: Any) -> str:
    """Case-folded; a heading in words, such as `Color Logits Red`, gets its underscores."""
    name = fold(key)
    if " " in name and not is_ours(name) and is_ours(joined := name.replace(" ", "_")):
        return joined
    return name


def is_ours(name: str) -> bool:
    """Whether a name has one of the layout's suffixes."""
    return bool(NUMERIC.fullmatch(name) or _ANNOTATION.fullmatch(name))


def loose(name: Any) -> str:
    """A spelling under which `No entry`, `no-entry` and `no_entry` agree, as do 7, 07 and 7.0."""
    word = unicodedata.normalize("NFKC", fold(name))
    if INTEGER.fullmatch(word):
        return str(int(word.partition(".")[0]))
    return re.sub(r"(?<=\S)[\s_-]+", "_", word)


@lru_cache(maxsize=4096)
def _spellings(values: tuple[Value, ...], boolean: bool) -> dict[str, int]:
    if boolean:
        return _TRUTH
    spellings = {}
    if not any(isinstance(value, int) for value in values):
        spellings = {str(index): index for index in range(len(values))}
    loosely = {loose(value): index for index, value in enumerate(values)}
    if len(loosely) == len(values):
        spellings |= loosely
    return spellings | {fold(value): index for index, value in enumerate(values)}


def index_of(word: str, concept: Concept) -> int | None:
    """Which value a word means: its name or, if no value is a number, its index."""
    spellings = _spellings(concept.values, concept.boolean)
    return spellings.get(fold(word), spellings.get(loose(word)))


@lru_cache(maxsize=16)  # every chunk of a file has the same names
def families(names: tuple[str, ...]) -> dict[str, list[str]]:
    """For each stem that some name extends with an underscore, the endings that follow it."""
    found: dict[str, list[str]] = {}
    for name in names:
        at = name.find("_")
        while at >= 0:
            found.setdefault(name[:at], []).append(name[at + 1 :])
            at = name.find("_", at + 1)
    return found


def numbered(stem: str, ends: Iterable[str]) -> list[str]:
    """`features_0`, `features_1`, ... in the order of their numbers, which may start at 1."""
    found = sorted((int(end), f"{stem}_{end}") for end in ends if end.isdecimal())
    for expected, (number, _) in enumerate(found, min(found[0][0], 1) if found else 0):
        if number != expected:
            raise DataError(f"column '{stem}_{expected}' is missing, but there is one for {number}")
    return [name for _, name in found]


@lru_cache(maxsize=4096)
def flat(
    stem: str, concept: Concept, predicted: bool, ends: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[int, ...]] | None:
    """The flat columns that make up array `stem`, in its order, and its shape past the rows."""
    objects = [_namings(domain.objects) for domain in concept.domains]
    layouts = [objects] if objects and (concept.boolean or not predicted) else []
    if predicted:
        truths: list[Sequence[Value]] = [("false", "true"), ("no", "yes"), (0, 1)]
        layouts.append([*objects, truths if concept.boolean else _namings(concept.values)])
    closest: tuple[list[str], list[str]] | None = None
    for spell in (fold, loose):
        found = {spell(end): end for end in ends}
        for axes in (axes for layout in layouts for axes in product(*layout)):
            wanted = ["_".join(map(spell, parts)) for parts in product(*axes)]
            lacking = [end for end in wanted if end not in found]
            taken = {found[end] for end in wanted if end in found}
            # Beside observed values, a name like `digit_labels_0` is another array's.
            extra = [end for end in ends if end not in taken] if predicted else []
            if len(taken) == len(wanted) and not extra:
                return tuple(f"{stem}_{found[end]}" for end in wanted), tuple(map(len, axes))
            if (taken or predicted) and (not closest or len(lacking) < len(closest[0])):
                closest = lacking, extra
    if closest is None:
        return None
    problems = [
        f"{verb} {listing((f'{stem}_{end}' for end in group), 4)}"
        for verb, group in zip(("missing:", "not declared:"), closest, strict=True)
        if group
    ]
    raise DataError(f"the {stem}_* columns do not match {concept.name}; {'; '.join(problems)}")


def _namings(values: Sequence[Value]) -> list[Sequence[Value]]:
    """An axis goes by its names or, unless those are numbers themselves, by its indices."""
    if any(INTEGER.fullmatch(str(value)) for value in values):
        return [values]
    return [values, range(len(values))]
