"""`mlnood init DATA`: the declarations that a data set implies, as the start of a rule file."""

import argparse
import os
import textwrap

from mlnood.cli.common import say
from mlnood.display import printable
from mlnood.errors import DataError, FileError
from mlnood.files import write_text
from mlnood.logic import Rules
from mlnood.logic.vocabulary import show_concept, show_domain
from mlnood.schema import Concept

_UNNAMED = """\
# A range such as 0..3 stands where the data does not name the values. Name them in the order of
# the network's outputs, as in {red, blue, yellow, white}.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, globs or folders of rows")
    parser.add_argument("-o", "--output", help="a new .rules file (default: standard output)")


def run(args: argparse.Namespace) -> None:
    from mlnood.data import load

    refuse_existing(args.output)
    concepts = load(args.data).concepts()
    if not concepts:
        columns = "color_logits, color_probs, or observed values such as color"
        raise DataError(f"{args.data[0]} has no column that holds a concept: {columns}")
    emit(declarations(concepts), args.output)


def declarations(concepts: tuple[Concept, ...]) -> str:
    domains = {domain.name: domain for concept in concepts for domain in concept.domains}
    lines = [*map(show_domain, domains.values()), *map(show_concept, concepts)]
    numbered = any(not c.boolean and c.values == tuple(range(len(c.values))) for c in concepts)
    text = _UNNAMED * numbered + "".join(f"{_wrapped(line)}\n" for line in lines)
    Rules.parse(text)
    return f"{text}\n# Rules go here, one on each line.\n"


def _wrapped(line: str) -> str:
    if '"' in line:  # a quoted name must stay on one line
        return line
    return textwrap.fill(line, 100, subsequent_indent="    ", break_long_words=False)


def refuse_existing(output: str | None) -> None:
    """A rule file is someone's own writing, so no command replaces one with a fresh start."""
    if output and os.path.lexists(output):
        raise FileError(f"{output} already exists; remove it, or choose another output path")


def emit(text: str, output: str | None) -> None:
    if output:
        write_text(output, text)
        say(f"wrote {output}")
    else:
        print(printable(text), end="")
