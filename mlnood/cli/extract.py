"""`mlnood extract`: images to concept outputs, to boxes, or to verdicts with reasons."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.checks import check_rate
from mlnood.cli.common import add_alpha, add_json, expanded, say
from mlnood.cli.images import (
    add_image_options,
    add_labels,
    add_word_options,
    check_exist,
    chosen_device,
    file_names,
    load_network,
    print_verdicts,
    say_how_read,
    word_options,
)
from mlnood.display import listing
from mlnood.errors import DataError, SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.nn import ConceptNetwork, ImageFiles


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "network",
        metavar="NETWORK",
        help="a file that `mlnood train` saved; a .rules file, for concepts from words; "
        "or a Hugging Face object detector or its folder, for boxes",
    )
    add("images", metavar="IMAGES", nargs="+", help="image files or folders")
    add("-o", "--output", metavar="FILE", help="for the outputs: .npz, .parquet, .csv, ...")
    add("--head", metavar="FILE", help="also write the last layer here (.npz), for `mlnood fit`")
    add("--model", metavar="MODEL", help="score and explain the images with this detector")
    add("--min-score", metavar="P", type=float, help="of an object detector's boxes (default: 0.1)")
    add_alpha(parser)
    add_labels(parser)
    add_word_options(parser)
    add_image_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    check_rate("alpha", args.alpha)
    args.images = expanded(args.images)
    check_exist(args.images)

    from mlnood import Detector, nn
    from mlnood.data import write
    from mlnood.nn.heads import given_names

    if _is_object_detector(args.network):
        _extract_boxes(args)
        return
    if args.min_score is not None:
        raise SettingError("--min-score goes with an object detector")
    _check_outputs(args)
    detector = None if args.model is None else Detector.load(args.model)
    network = _network(args)
    network.check(None if detector is None else detector.rules)
    images, labels, facts = _images(args, network)
    check_outputs([args.output, args.head], [*images.paths, *network.rules.files])
    say_how_read(images.on_scale(network.bits))
    if lacking := sorted(given_names(network.rules) - set(facts)):
        say(f"Pictures do not say what is given ({listing(lacking)}); a --labels table can.")
    files = file_names(images)
    outputs = cache(lambda: nn.collect(network, images, batch_size=args.batch_size))

    def rows() -> Iterator[dict[str, Any]]:  # lazy, so that a wrong suffix is refused at once
        without_gaps = {
            name: column for name, column in labels.items() if "" not in column.ravel().tolist()
        }
        yield {"file": files, **outputs(), **facts, **without_gaps}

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
        print_verdicts(args, detector, outputs() | facts, files)


def _is_object_detector(network: str) -> bool:
    """A model's folder, or a name such as facebook/detr-resnet-50 that is no mistyped path."""
    if os.path.isdir(network):  # noqa: PTH112 (pathlib raises for a very long name)
        return os.path.isfile(Path(network, "config.json"))  # noqa: PTH113
    if not re.fullmatch(r"[\w-]{1,96}/[\w.-]{1,96}", network) or Path(network).parent.exists():
        return False
    return Path(network).suffix.lower() not in (".rules", ".network")


def _extract_boxes(args: argparse.Namespace) -> None:
    from mlnood import nn
    from mlnood.data import write
    from mlnood.nn.detection import MIN_SCORE

    if args.model:
        raise SettingError("write the boxes with -o, and then give that file to `mlnood score`")
    for option in "head", "labels", "target", "prompts", "backbone", "precision", "measure":
        if vars(args)[option]:
            raise SettingError(f"--{option} does not go with an object detector")
    min_score = MIN_SCORE if args.min_score is None else args.min_score
    detector = nn.ObjectDetector(args.network, min_score).to(chosen_device(args))
    images = nn.ImageFiles(args.images, detector.prepare, args.bits)
    images.paths = list(dict.fromkeys(images.paths))  # a repeated name would double its boxes
    check_outputs([args.output], images.paths)
    say_how_read(images)

    def rows() -> Iterator[dict[str, Any]]:  # lazy, so that a wrong suffix is refused at once
        yield detector.table(images, file_names(images))

    write(args.output, rows(), json=args.json)


def _network(args: argparse.Namespace) -> "ConceptNetwork":
    from mlnood import Rules, nn

    if Path(args.network).suffix.lower() == ".rules":
        rules, device = Rules.load(args.network), chosen_device(args)
        if rules.detections:
            raise SettingError(
                "rules about detections need boxes: in their place, name an object detector "
                "such as facebook/detr-resnet-50"
            )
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
) -> tuple["ImageFiles", dict[str, Any], dict[str, Any]]:
    """The pictures, their labels and their given facts."""
    from mlnood import nn
    from mlnood.nn.images import read_listing

    rules, target = network.rules, network.target
    if args.labels:
        if len(args.images) > 1:
            raise SettingError("with --labels, give the one folder that its paths start from")
        paths, labels, facts = read_listing(rules, args.images[0], args.labels, target)
        return nn.ImageFiles(paths, network.prepare, args.bits), labels, facts
    images = nn.ImageFiles(args.images, network.prepare, args.bits)
    for concept in rules.concepts:
        if concept.name == target:
            with suppress(DataError):  # new images need not be sorted by class
                return images, images.folder_labels(concept), {}
    return images, {}, {}
