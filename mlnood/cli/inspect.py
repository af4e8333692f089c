"""`mlnood inspect`: new images in, verdicts with reasons out."""

import argparse

from mlnood.checks import check_rate
from mlnood.cli.common import add_alpha, add_json, expanded
from mlnood.cli.images import (
    add_image_options,
    check_exist,
    file_names,
    load_network,
    print_verdicts,
    say_how_read,
)
from mlnood.errors import FileError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a detector that `mlnood learn` saved")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="image files or folders")
    add_alpha(parser)
    add_image_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    check_rate("alpha", args.alpha)
    paths = expanded(args.images)
    check_exist(paths)

    from mlnood import Detector, nn
    from mlnood.nn.learning import network_path

    detector, beside = Detector.load(args.model), network_path(args.model)
    if not beside.exists():
        raise FileError(
            f"there is no {beside}, which `mlnood learn` writes beside its detector; with another "
            f"network, run: mlnood extract NETWORK IMAGES --model {args.model}"
        )
    network = load_network(beside, args)
    network.check(detector.rules)
    images = nn.ImageFiles(paths, network.prepare, args.bits).on_scale(network.bits)
    say_how_read(images)
    outputs = nn.collect(network, images, batch_size=args.batch_size)
    print_verdicts(args, detector, outputs, file_names(images))
