"""`mlnood train`: concept heads from a folder of images."""

import argparse
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import say
from mlnood.cli.images import add_image_options, chosen_device, say_skipped
from mlnood.display import listing
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.nn import ImageFiles

CONVNET = "convnet"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a rule file, which declares the concepts")
    add("images", metavar="IMAGES", help="a folder with a sub-folder of images for each class")
    add("-o", "--output", metavar="NETWORK", required=True, help="the file to write")
    add(
        "--backbone",
        metavar="NAME",
        default="facebook/dinov2-small",
        help=f"a Hugging Face model or its folder (default: %(default)s); or '{CONVNET}', to train "
        "a small network for each concept on 32 x 32 pixels, with no download",
    )
    add("--fine-tune", action="store_true", help="train a pretrained backbone too, not only heads")
    add("--outliers", metavar="FOLDER", help="auxiliary outliers, for a concept such as is_sign")
    add("--rule-loss", metavar="W", type=float, default=0.0, help="add the rules to the loss")
    add("--target", metavar="CONCEPT", help="what sub-folders name (default: most values)")
    add("--epochs", metavar="N", type=int, default=10, help="when a backbone is trained (10)")
    add("--seed", metavar="N", type=int, default=0)
    add_image_options(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood import Rules, nn
    from mlnood.nn.heads import predicted_by

    rules, device = Rules.load(args.rules), chosen_device(args)
    check_outputs([args.output], [args.labels, *rules.files])
    from_scratch = args.backbone == CONVNET
    if from_scratch:
        seeds = enumerate(predicted_by(rules), args.seed)
        backbones: Any = {c.name: nn.ConvNet(seed=seed).to(device) for seed, c in seeds}
        prepare = next(iter(backbones.values())).prepare
    else:
        backbones = nn.Pretrained(args.backbone).to(device)
        prepare = backbones.prepare
    images, labels = nn.labelled_images(rules, args.images, prepare, args.labels, args.target)
    outliers = None if args.outliers is None else nn.ImageFiles(args.outliers, prepare)

    labelled = [name.removesuffix("_labels") for name in labels]
    rest = [each.name for each in predicted_by(rules) if each.name not in labelled]
    left_over = f" Left to the rules: {listing(rest)}." if rest else ""
    say(f"Labelled: {listing(labelled)}.{left_over}")

    def inputs(files: "ImageFiles") -> Any:
        check_outputs([args.output], files.paths)
        say_skipped(files)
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
    network.save(args.output)
    say(f"Trained on {len(images):,} images, and wrote {args.output}.")
    say("Next, `mlnood extract` ordinary images that it has not seen, and `mlnood fit` on those.")
