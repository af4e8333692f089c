"""`mlnood extract`: images to concept outputs or, given a detector, to verdicts with reasons."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_alpha, add_json, say
from mlnood.cli.images import (
    add_image_options,
    add_labels,
    add_word_options,
    chosen_device,
    file_names,
    load_network,
    print_verdicts,
    say_how_read,
    word_options,
)
from mlnood.errors import DataError, SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.nn import ConceptNetwork, ImageFiles


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "network",
        metavar="NETWORK",
        help="a file that `mlnood train` saved; or a .rules file, for concepts from words",
    )
    add("images", metavar="IMAGES", nargs="+", help="image files or folders")
    add("-o", "--output", metavar="FILE", help="for the outputs: .npz, .parquet, .csv, ...")
    add("--head", metavar="FILE", help="also write the last layer here (.npz), for `mlnood fit`")
    add("--model", metavar="MODEL", help="score and explain the images with this detector")
    add_alpha(parser)
    add_labels(parser)
    add_word_options(parser)
    add_image_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood import Detector, nn
    from mlnood.data import write

    _check_outputs(args)
    detector = None if args.model is None else Detector.load(args.model)
    network = _network(args)
    network.check(None if detector is None else detector.rules)
    images, labels = _images(args, network)
    check_outputs([args.output, args.head], [*images.paths, *network.rules.files])
    say_how_read(images.on_scale(network.bits))
    files = file_names(images)
    outputs = cache(lambda: nn.collect(network, images, batch_size=args.batch_size))

    def rows() -> Iterator[dict[str, Any]]:  # lazy, so that a wrong suffix is refused at once
        without_gaps = {
            name: column for name, column in labels.items() if "" not in column.tolist()
        }
        yield {"file": files, **outputs(), **without_gaps}

    if args.output or not (args.head or detector):
        write(args.output, rows(), json=args.json)
    if args.head:
        if (head := outputs().head) is None:
            raise SettingError(
                f"'{network.target}' is a number or has arguments, so it has no head to write"
            )
        write(args.head, head)
    shares = nn.accuracy(network.rules, outputs() | labels) if labels else {}
    if shares:
        say(f"Accuracy: {', '.join(f'{name} {share:.1%}' for name, share in shares.items())}.")
    if detector is not None:
        print_verdicts(args, detector, outputs(), files)


def _network(args: argparse.Namespace) -> "ConceptNetwork":
    from mlnood import Rules, nn

    if Path(args.network).suffix.lower() == ".rules":
        rules, device = Rules.load(args.network), chosen_device(args)
        return nn.from_words(rules, args.prompts, **word_options(args)).to(device)
    if args.prompts or args.backbone or args.precision or args.target:
        raise SettingError(
            "--prompts, --backbone, --precision and --target go with a .rules file; "
            "a saved network has its own"
        )
    return load_network(args.network, args)


def _check_outputs(args: argparse.Namespace) -> None:
    if args.head and Path(args.head).suffix.lower() not in (".npz", ".safetensors"):
        raise SettingError(f"a head goes in an .npz or .safetensors file, not in {args.head}")
    check_outputs([args.output, args.head], [args.network, args.model, args.labels, args.prompts])


def _images(
    args: argparse.Namespace, network: "ConceptNetwork"
) -> tuple["ImageFiles", dict[str, Any]]:
    from mlnood import nn

    rules, target = network.rules, network.target
    if args.labels:
        if len(args.images) > 1:
            raise SettingError("with --labels, give the one folder that its paths start from")
        return nn.labelled_images(
            rules, args.images[0], network.prepare, args.labels, target, args.bits
        )
    images = nn.ImageFiles(args.images, network.prepare, args.bits)
    for concept in rules.concepts:
        if concept.name == target:
            with suppress(DataError):  # new images need not be sorted by class
                return images, images.folder_labels(concept)
    return images, {}
