"""`mlnood train`: concept heads from a folder of images."""

import argparse
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import say
from mlnood.cli.images import (
    add_image_options,
    add_labels,
    add_outliers,
    add_word_options,
    check_exist,
    chosen_device,
    lesson,
    say_how_read,
)
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood import Rules
    from mlnood.nn import ConceptNetwork, ImageFiles
    from mlnood.nn.findings import Findings

CONVNET = "convnet"
_TO_TRAIN = "facebook/dinov2-small"  # the default where words play no part
_MEASURED_IMAGES = 1000  # at most this many go through a trained network again, for its findings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a rule file, which declares the concepts")
    add("images", metavar="IMAGES", help="a folder with a sub-folder of images for each class")
    add("-o", "--output", metavar="NETWORK", required=True, help="the file to write")
    add_word_options(
        parser,
        other_backbones=f"; or '{CONVNET}', to train a small network for each concept on "
        "32 x 32 pixels, with no download",
    )
    add("--fine-tune", action="store_true", help=f"train the backbone too (default: {_TO_TRAIN})")
    add("--rule-loss", metavar="W", type=float, default=0.0, help="add the rules to the loss")
    add("--epochs", metavar="N", type=int, default=10, help="when a backbone is trained (10)")
    add("--seed", metavar="N", type=int, default=0)
    add_labels(parser)
    add_outliers(parser)
    add_image_options(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood import Rules

    rules = Rules.load(args.rules)
    check_exist([args.images, args.outliers])
    check_outputs([args.output], [args.labels, args.prompts, *rules.files])
    if args.backbone == CONVNET or args.fine_tune or args.rule_loss:
        network, findings = _all_heads_together(args, rules)
    else:
        network, findings = lesson(args, rules, [args.output]).network()
    network.save(args.output)
    say(findings)
    say(f"Wrote {args.output}.")
    say("Next, `mlnood extract` ordinary images that it has not seen, and `mlnood fit` on those.")


def _all_heads_together(
    args: argparse.Namespace, rules: "Rules"
) -> tuple["ConceptNetwork", "Findings"]:
    """On labels alone, given or derived."""
    from mlnood import nn
    from mlnood.data.evidence import sample_rows
    from mlnood.nn.choosing import LABELS
    from mlnood.nn.findings import Findings
    from mlnood.nn.heads import predicted_by

    if args.prompts or args.measure:
        raise SettingError(
            f"--prompts and --measure do not go with --fine-tune, --rule-loss or '{CONVNET}'"
        )
    device, from_scratch = chosen_device(args), args.backbone == CONVNET
    if from_scratch:
        seeds = enumerate(predicted_by(rules), args.seed)
        backbones: Any = {c.name: nn.ConvNet(seed=seed).to(device) for seed, c in seeds}
        prepare = next(iter(backbones.values())).prepare
    else:
        precision = args.precision or ("float32" if args.fine_tune else "auto")
        backbones = nn.Pretrained(args.backbone or _TO_TRAIN, precision).to(device)
        prepare = backbones.prepare
    images, labels = nn.labelled_images(
        rules, args.images, prepare, args.labels, args.target, args.bits
    )
    outliers = None
    if args.outliers is not None:
        outliers = nn.ImageFiles(args.outliers, prepare, args.bits).on_scale(images.bits)

    def inputs(files: "ImageFiles") -> Any:
        check_outputs([args.output], files.paths)
        say_how_read(files)
        return files[:] if from_scratch else files  # small enough to read once, and keep

    network = nn.train(
        rules,
        backbones,
        (inputs(images), labels),
        frozen=not (from_scratch or args.fine_tune),
        outliers=None if outliers is None else inputs(outliers),
        rule_loss=args.rule_loss,
        target=args.target,
        augment=nn.jitter,
        epochs=args.epochs,
        batch_size=args.batch_size,
        seed=args.seed,
    )
    network.bits = images.bits

    rows = sample_rows(len(images), min(len(images), _MEASURED_IMAGES)).numpy()
    sample = nn.ImageFiles([images.paths[row] for row in rows], prepare)
    their_labels = {name: column[rows] for name, column in labels.items()}
    outputs = nn.collect(network, (sample, their_labels), batch_size=args.batch_size)
    judged_by = dict.fromkeys(network.backbone_of, LABELS)
    measured_on = f"{len(rows):,} of the training pictures"
    return network, Findings.of(rules, network.target, judged_by, outputs, measured_on)
