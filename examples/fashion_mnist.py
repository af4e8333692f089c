"""Start to finish on clothes: write rules, train, fit, discover, analyse and report.

    apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py

Fashion-MNIST and its class labels are by Han Xiao, Kashif Rasul and Roland Vollgraf (2017). Six
classes are known and four held out. The attributes in fashion_mnist.rules are model-labelled.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import mlnood
from mlnood import nn, report

CLASSES = np.array([
    "t_shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle_boot",
])  # fmt: skip
HELD_OUT = ["dress", "coat", "sandal", "bag"]
FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's


def read(folder, split):
    """Images (n, 1, 28, 28) and class names."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 1, 28, 28), CLASSES[labels[8:]]


def with_pixels(network, images, labels):
    """The network's outputs, and the pixels as a further column for the report."""
    return nn.collect(network, (images, labels)) | {"image": images}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="of the .gz files")
    parser.add_argument("--quick", action="store_true", help="a tenth of the images")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not args.folder.is_dir():
        parser.error(f"no folder {args.folder}: install dataset-fashion-mnist, or give your own")
    step = 10 if args.quick else 1
    x, y = (each[::step] for each in read(args.folder, "train"))
    test_x, test_y = (each[::step] for each in read(args.folder, "t10k"))
    known = np.flatnonzero(~np.isin(y, HELD_OUT))
    train_rows, val_rows = known[: 12_000 // step], known[-3000 // step :]

    # Train. Only classes are labelled: the rules give the attributes.
    rules = mlnood.Rules.load(Path(__file__).with_suffix(".rules"))
    backbones = {}
    for seed, concept in enumerate(rules.concepts, 10 * args.seed):
        widths = (16, 32, 32, 64) if concept.name == "class" else (8, 16, 32)
        backbones[concept.name] = nn.ConvNet(widths, grey=True, seed=seed)
    network = nn.train(rules, backbones, (x[train_rows], y[train_rows]), epochs=3, seed=args.seed)
    train, val = (nn.collect(network, (x[rows], y[rows])) for rows in (train_rows, val_rows))
    is_known = ~np.isin(test_y, HELD_OUT)
    test = with_pixels(network, test_x[is_known], test_y[is_known])
    unknown = {name: with_pixels(network, test_x[test_y == name], {}) for name in HELD_OUT}
    print("Accuracy:", {name: round(share, 3) for name, share in nn.accuracy(rules, test).items()})

    # Fit, with no outliers and every setting at its default.
    detector = mlnood.Detector(rules).fit(val, train=train, head=train.head)
    comparison = detector.compare(test, unknown, refine="refine")
    print(f"\n{comparison}")

    # Discover rules from none, against other dresses. The other three classes stay unseen.
    dresses = nn.collect(network, x[y == "dress"][:1000])
    found = mlnood.discover(rules[:0], train, val, dresses, max_rules=10)
    print(f"\n{found}\n\n{found.detector.compare(test, unknown)}")

    # Analyse: which of the written rules do the networks' outputs bear out?
    posterior = mlnood.posterior(rules, val, method="laplace" if args.quick else "nuts")
    print(f"\n{posterior.summary()}")

    page = report.write(
        "fashion-report.html", detector, test, unknown, posterior=posterior, images="image"
    )
    print(f"\nWrote {page}")
    return comparison


if __name__ == "__main__":
    main()
