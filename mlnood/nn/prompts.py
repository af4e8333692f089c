"""How each concept is asked of an image-text model: in which words, and of which view."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from os import PathLike as AnyPath
from pathlib import Path
from typing import Any

from mlnood.checks import check_choice
from mlnood.data.layout import index_of
from mlnood.display import listing
from mlnood.errors import FileError, SettingError, did_you_mean
from mlnood.files import PathLike, read_text
from mlnood.logic import Rules
from mlnood.nn.heads import predicted_by
from mlnood.nn.views import WHOLE, Region, View
from mlnood.schema import OTHER, Concept

Prompts = Mapping[str, Any] | PathLike | None

_SETTINGS = ("prompt", "prompts", "region", "grey", "examples")
_FOR_A_VALUE = ["a photo of something {}", "a photo of a {}"]
_FOR_TRUE = ["a photo of {}"]
_FOR_FALSE = ["a photo"]  # these models cannot read "not", so false is whatever is less like true
_FOR_OTHER = ["a photo of something else"]


@dataclass(frozen=True)
class Question:
    view: View = field(default_factory=View)
    texts: list[list[str]] = field(default_factory=list)  # a few wordings for each value
    examples: dict[int, list[Path]] = field(default_factory=dict)  # files or folders, by value
    has_own_words: bool = False


def read_prompts(rules: Rules, prompts: Prompts) -> dict[str, Question]:
    """A question for each concept and number that a network predicts. A number has only a view."""
    if isinstance(prompts, str | AnyPath):
        tables, folder, source = _read_toml(Path(prompts)), Path(prompts).parent, str(prompts)
    elif prompts is None or isinstance(prompts, Mapping):
        tables, folder, source = dict(prompts or {}), Path(), "prompts"
    else:
        raise SettingError(f"prompts are a mapping or a TOML file, not a {type(prompts).__name__}")
    predicted = {each.name: each for each in predicted_by(rules)}
    tables = {str(name).casefold(): table for name, table in tables.items()}
    with _placed(source):
        for name in tables:
            check_choice("concept", name, predicted)
    questions = {}
    for name, each in predicted.items():
        with _placed(f"{source}, [{name}]"):
            table = tables.get(name, {})
            if not isinstance(table, Mapping):
                raise SettingError(f'expected a table of settings, such as prompt = "{table}"')
            is_concept = isinstance(each, Concept)
            for key in table:
                check_choice("setting", key, _SETTINGS if is_concept else ("region", "grey"))
            if isinstance(each, Concept):
                questions[name] = _question(each, table, folder)
            else:
                questions[name] = Question(_view(table))
    return questions


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise FileError(f"{path} is not valid TOML: {error}") from error


@contextmanager
def _placed(place: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{place}: {error}") from None


def _question(concept: Concept, table: Mapping[str, Any], folder: Path) -> Question:
    texts = _texts_from_names(concept, table.get("prompt"))
    for value, given in _by_value(concept, table, "prompts").items():
        texts[value] = _texts("a prompt", given)
    examples = {
        value: [folder / path for path in _texts("an example", given)]
        for value, given in _by_value(concept, table, "examples").items()
    }
    has_own_words = any(key in table for key in ("prompt", "prompts", "examples"))
    return Question(_view(table), texts, examples, has_own_words)


def _texts_from_names(concept: Concept, prompt: Any) -> list[list[str]]:
    templates = None if prompt is None else _texts("a prompt", prompt)
    if concept.boolean:
        name = concept.name.removeprefix("is_").removeprefix("has_")
        return [_FOR_FALSE, _filled(templates or _FOR_TRUE, name)]
    if templates and not all("{}" in each for each in templates):
        raise SettingError("the prompt needs {} where each value's name goes")
    texts = [_filled(templates or _FOR_A_VALUE, str(value)) for value in concept.values]
    if concept.open:
        texts[concept.values.index(OTHER)] = _FOR_OTHER
    return texts


def _filled(templates: list[str], name: str) -> list[str]:
    return [template.replace("{}", name.replace("_", " ")) for template in templates]


def _texts(what: str, given: Any) -> list[str]:
    texts = given if isinstance(given, list | tuple) else [given]
    are_texts = all(isinstance(each, str | AnyPath) and str(each).strip() for each in texts)
    if not texts or not are_texts:
        raise SettingError(f"{what} must be a text or a list of texts, not {given!r}")
    return [str(each) for each in texts]


def _by_value(concept: Concept, table: Mapping[str, Any], key: str) -> dict[int, Any]:
    """A setting that has an entry for some of the values, by their indices."""
    values = [str(value).casefold() for value in concept.values]
    entries = table.get(key, {})
    if not isinstance(entries, Mapping):
        raise SettingError(f'{key} go by value, as in {key} = {{ {values[-1]} = "..." }}')
    by_index = {}
    for name, entry in entries.items():
        index = index_of(str(name), concept)
        if index is None:
            hint = did_you_mean(str(name).casefold(), values)
            raise SettingError(f"'{name}' is not one of its values ({listing(values)}){hint}")
        by_index[index] = entry
    return by_index


def _view(table: Mapping[str, Any]) -> View:
    grey = table.get("grey", False)
    if not isinstance(grey, bool):
        raise SettingError(f"grey must be true or false, not {grey!r}")
    return View(_region(table.get("region", WHOLE)), grey)


def _region(given: Any) -> Region:
    is_list = isinstance(given, list | tuple)
    if is_list and len(given) == 4 and all(isinstance(edge, Real) for edge in given):
        left, top, right, bottom = map(float, given)
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    raise SettingError(
        "a region is [left, top, right, bottom], as shares of the picture from 0 to 1, "
        f"with left below right and top below bottom; not {given!r}"
    )
