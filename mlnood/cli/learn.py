"""`mlnood learn`: rules and a folder of good images in, a detector and its network out."""

import argparse

from mlnood.cli.common import add_json, say, show
from mlnood.cli.images import (
    add_image_options,
    add_labels,
    add_outliers,
    add_word_options,
    check_exist,
    lesson,
)
from mlnood.files import PathLike, check_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a .rules file")
    add("images", metavar="IMAGES", help="a folder of good images, perhaps in sub-folders by class")
    add(
        "-o",
        "--output",
        metavar="MODEL",
        required=True,
        help="where to save the detector; its network goes in MODEL.network",
    )
    add_word_options(parser)
    add_labels(parser)
    add_outliers(parser)
    add_image_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.logic import Rules

    rules = Rules.load(args.rules)  # first, so that a mistake in them need not wait for torch
    check_exist([args.images, args.outliers])

    from mlnood.nn.learning import check_nothing_given, network_path

    outputs: list[PathLike] = [args.output, network_path(args.output)]
    check_outputs(outputs, [args.labels, args.prompts, *rules.files])
    check_nothing_given(rules)
    learned = lesson(args, rules, outputs).network_and_detector()
    learned.save(args.output)
    show(learned.findings, args)
    say("\n".join(learned.detector.notes()))
    say(f"Saved {outputs[0]} and {outputs[1]}. Next: mlnood inspect {args.output} IMAGE")
