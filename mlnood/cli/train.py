"""`mlnood train`, and what it shares with `mlnood extract`."""

import argparse
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import say
from mlnood.display import listing
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    import torch

    from mlnood.nn import ImageFiles

SCRATCH = "convnet"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a rule file, which declares the concepts")
    add("images", metavar="IMAGES", help="a folder with a sub-folder of images for each class")
    add("-o", "--output", metavar="NETWORK", required=True, help="the file to write")
    add(
        "--backbone",
        metavar="NAME",
        default="facebook/dinov2-small",
        help=f"a Hugging Face model or its folder (default: %(default)s); or '{SCRATCH}', to train "
        "a small network for each concept on 32 x 32 pixels, with no download",
    )
    add("--fine-tune", action="store_true", help="train a pretrained backbone too, not only heads")
    add("--outliers", metavar="FOLDER", help="auxiliary outliers, for a concept such as is_sign")
    add("--rule-loss", metavar="W", type=float, default=0.0, help="add the rules to the loss")
    add("--target", metavar="CONCEPT", help="what sub-folders name (default: most values)")
    add("--epochs", metavar="N", type=int, default=10, help="when a backbone is trained (10)")
    add("--seed", metavar="N", type=int, default=0)
    add_common(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood import Rules, nn

    rules, device = Rules.load(args.rules), chosen_device(args)
    check_outputs([args.output], [args.labels, *rules.files])
    scratch = args.backbone == SCRATCH
    if scratch:
        seeds = enumerate(rules.concepts, args.seed)
        backbones: Any = {c.name: nn.ConvNet(seed=seed).to(device) for seed, c in seeds}
        prepare = next(iter(backbones.values())).prepare
    else:
        backbones = nn.Pretrained(args.backbone).to(device)
        prepare = backbones.prepare
    images, labels = nn.labelled_images(rules, args.images, prepare, args.labels, args.target)
    outliers = None if args.outliers is None else nn.ImageFiles(args.outliers, prepare)

    given = [name.removesuffix("_labels") for name in labels]
    rest = [concept.name for concept in rules.concepts if concept.name not in given]
    say(f"Labelled: {listing(given)}." + f" Left to the rules: {listing(rest)}." * bool(rest))

    def inputs(files: "ImageFiles") -> Any:
        announce(files, args.output)
        return files[:] if scratch else files  # so small that they are read once, not each epoch

    network = nn.train(
        rules,
        backbones,
        (inputs(images), labels),
        frozen=not (scratch or args.fine_tune),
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


def add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", metavar="TABLE", help="a column `file`, and one for each labelled concept")
    add("--batch-size", metavar="N", type=int, default=32, help="(default: %(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def chosen_device(args: argparse.Namespace) -> "torch.device":
    import torch

    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each of these
        raise SettingError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from error


def announce(files: "ImageFiles", *outputs: str | None) -> None:
    """Say which files were passed over, and refuse to write over an image."""
    check_outputs(outputs, files.paths)
    if files.skipped:
        say(f"Skipped files that are not images: {len(files.skipped):,}, as {files.skipped[0]}.")
