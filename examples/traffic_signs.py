"""From photographs of traffic signs to one module that scores and explains new images.

    python examples/traffic_signs.py GTSRB/Final_Training/Images
    python examples/traffic_signs.py            # gtsrb/images.npz in the folder MLNOOD_DATA

The German Traffic Sign Recognition Benchmark and its class labels are by J. Stallkamp,
M. Schlipsing, J. Salmen and C. Igel (2011). Each class's colour and shape are model-labelled.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_sample_images

import mlnood
from mlnood import nn

rules = mlnood.Rules.shipped("gtsrb_supervised")


def official(folder):
    """Training, validation and test signs. The 30 frames of one sign's track stay together."""
    files, labels = nn.labelled_images(rules, folder, nn.ConvNet().prepare)
    tracks = [f"{path.parent.name}/{path.name.split('_')[0]}" for path in files.paths]
    fold = np.unique(tracks, return_inverse=True)[1] % 10
    images, classes = files[:], labels["class_labels"]
    return [(images[rows], classes[rows]) for rows in (fold > 1, fold == 0, fold == 1)], {}


def packed(path):
    """The same from a sample of the signs, which comes with real outliers."""
    data = np.load(path)
    train, test, odd = (
        torch.from_numpy(data[f"{name}_images"]).permute(0, 3, 1, 2)
        for name in ("train", "test", "ood")
    )
    labels, source = data["test_labels"], data["ood_source"]
    splits = [(train, data["train_labels"]), (test[::2], labels[::2]), (test[1::2], labels[1::2])]
    return splits, {str(name): odd[source == name] for name in np.unique(source)}


def not_signs(count):
    """Auxiliary outliers: patches of the two photographs that come with scikit-learn."""
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    patches = []
    for step in (2, 4, 8):
        smaller = photos[..., ::step, ::step]
        grid = smaller.unfold(2, 32, 8).unfold(3, 32, 8)  # (photo, channel, row, column, 32, 32)
        patches.extend(grid.movedim(1, 3).flatten(0, 2))
    chosen = np.random.default_rng(0).choice(len(patches), count, replace=False)
    return torch.stack(patches)[chosen]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="the official training images")
    parser.add_argument("--quick", action="store_true", help="tiny networks, briefly trained")
    args = parser.parse_args(argv)
    sample = Path(os.environ.get("MLNOOD_DATA", ""), "gtsrb/images.npz")
    if not args.folder and not sample.is_file():
        parser.error("give the folder of GTSRB's training images, or set MLNOOD_DATA")
    (train, val, test), outliers = official(args.folder) if args.folder else packed(sample)
    outliers["red and blue swapped"] = test[0].flip(1)

    # Only classes are labelled. The rules give colour and shape, and `is_sign` is false on the
    # auxiliary outliers. Each concept has a network of its own, so that they can disagree.
    small = (8, 16, 32)
    backbones = {
        "class": nn.ConvNet(small if args.quick else (16, 32, 64, 64, 128), grey=True),
        "color": nn.ConvNet(small),
        "shape": nn.ConvNet(small if args.quick else (8, 16, 32, 64), grey=True),
        "is_sign": nn.ConvNet(small),
    }
    epochs = 2 if args.quick else 15
    network = nn.train(
        rules, backbones, train, outliers=not_signs(1000), augment=nn.jitter, epochs=epochs
    )

    seen, held_out, new = (nn.collect(network, split) for split in (train, val, test))
    print("Accuracy:", {name: round(x, 3) for name, x in nn.accuracy(rules, new).items()})
    detector = mlnood.Detector(rules).fit(held_out, train=seen, head=seen.head)
    comparison = detector.compare(
        new, {name: nn.collect(network, x) for name, x in outliers.items()}
    )
    print(comparison, end="\n\n")

    module = nn.DetectorModule(network, detector)
    swapped = outliers["red and blue swapped"][:100]
    print("Of a hundred recoloured signs, this one breaks the rules most.")
    print(max(module.explain(swapped), key=lambda why: why.rules.score))
    return comparison


if __name__ == "__main__":
    main()
