"""`mlnood init DATA`: the declarations that a data set implies, as the start of a rule file."""

import argparse
import os
import re
import textwrap
from typing import TYPE_CHECKING

from mlnood.cli.common import say
from mlnood.cli.inputs import add_annotations
from mlnood.display import listing, printable
from mlnood.errors import DataError, Error, FileError
from mlnood.files import write_text
from mlnood.logic import Rules, quote
from mlnood.logic.printing import show_declaration
from mlnood.schema import Concept, Number

if TYPE_CHECKING:
    from mlnood.data import Table
    from mlnood.data.declarations import Declarations

_MOST_NAMED = 30  # columns in one remark
_COLUMNS_OF_BOXES = [{"image", "x1", "y1", "x2", "y2"}, {"image_id", "bbox"}]  # ours, and COCO's
_UP_TO_A_COMMA = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^",])+,?')

_UNNAMED = """\
# A range such as 0..3 stands where the data does not name the values. Name them in the order of
# the network's outputs, as in {red, blue, yellow, white}.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+", help="files, globs or folders of rows or boxes"
    )
    parser.add_argument("-o", "--output", help="a new .rules file (default: standard output)")
    add_annotations(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import Scenes
    from mlnood.data.declarations import declarations_for, declarations_for_scenes

    refuse_existing(args.output)
    data = _rows_or_scenes(args.data, args.annotations)
    found = declarations_for_scenes(data) if isinstance(data, Scenes) else declarations_for(data)
    remarks = _remarks(found)
    if not found.declared and not found.domains:
        columns = "color_logits, color_probs, or observed values such as color or speed"
        raise DataError(
            " ".join([f"{args.data[0]} has no column to declare: {columns}.", *remarks])
        )
    comments = "".join(f"# {line}\n" for remark in remarks for line in textwrap.wrap(remark, 98))
    sections = [_declarations(found), comments, "# Rules go here, one on each line.\n"]
    emit("\n".join(filter(None, sections)), args.output)
    if args.output:  # otherwise they have just been printed
        for remark in remarks:
            say(remark)


def _rows_or_scenes(paths: list[str], annotations: str | None) -> "Table":
    """There are no rules yet to say which they are, so the files' format and columns tell."""
    from mlnood.data import detections, load

    try:
        table = load(paths)
    except Error as not_rows:
        try:
            return detections(paths, annotations=annotations)
        except Error as not_boxes:
            if str(not_boxes) == str(not_rows):
                raise
            raise DataError(f"{not_rows}\nNor can it be read as boxes: {not_boxes}") from None
    has_boxes = any(columns <= set(table) for columns in _COLUMNS_OF_BOXES)
    return detections(paths, annotations=annotations) if has_boxes or annotations else table


def _declarations(found: "Declarations") -> str:
    declared = found.declared
    domains = {domain.name: domain for domain in found.domains}
    domains |= {domain.name: domain for each in declared for domain in each.domains}
    lines = [*map(show_declaration, domains.values()), *map(show_declaration, declared)]
    text = "".join(f"{_wrapped(line)}\n" for line in lines)
    Rules.parse(text)  # a table may be past the language's limits
    return _UNNAMED + text if any(map(_has_unnamed_values, declared)) else text


def _has_unnamed_values(declared: Concept | Number) -> bool:
    if isinstance(declared, Number) or declared.boolean:
        return False
    return declared.values == tuple(range(len(declared.values)))


def _has_open_numbers(declared: Concept | Number) -> bool:
    if isinstance(declared, Number) or not declared.open:
        return False
    return all(isinstance(value, int) for value in declared.values[:-1])


def _remarks(found: "Declarations") -> list[str]:
    def names(columns: list[str]) -> str:
        return listing(map(quote, columns), most=_MOST_NAMED)

    remarks = [f"Left out {names(columns)}: {why}." for why, columns in found.left_out.items()]
    if found.with_gaps:
        remarks.append(f"Empty cells in {names(found.with_gaps)}: fit with --missing marginalise.")
    if found.from_digits:
        remarks.append(
            f"Taken for true and false: {names(found.from_digits)}. Any other number will be "
            "refused there; if one can occur, as in a count, declare a `number`."
        )
    coded = [each.name for each in found.declared if _has_open_numbers(each)]
    if coded:
        remarks.append(f"Taken for categories: {names(coded)}. For < and >, declare a `number`.")
    return remarks


def _wrapped(line: str) -> str:
    """Broken only after a comma between values, since a quoted name must stay on one line."""
    lines = [""]
    for piece in _UP_TO_A_COMMA.findall(line):
        if lines[-1] and len(lines[-1] + piece) > 100:
            lines.append("   ")
        lines[-1] += piece
    return "\n".join(lines)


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
