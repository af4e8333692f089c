"""Assembly faults in photographs of juice bottles, learned from good bottles alone.

    python examples/juice_bottles.py FOLDER

FOLDER has train/good, test/good, and under test/ a folder for each kind of fault: the layout of
MVTec LOCO AD's juice bottles (P. Bergmann, K. Batzner, M. Fauser, D. Sattlegger and C. Steger,
2022). What is known about bottles is in `measure`, juice_bottles.rules and juice_bottles.toml.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

import mlnood
from mlnood import nn

HERE = Path(__file__).parent


def measure(picture):
    """Heights and offsets, in pixels of the picture at 400 × 800."""
    red, green, blue = np.asarray(picture.resize((400, 800)), np.float32).transpose(2, 0, 1)
    glass = np.flatnonzero(red[70:130].mean(0) > 25)  # the columns of the bottle's mouth
    middle = int(np.median(glass)) if len(glass) else 200
    neck = np.median(red[145:300, max(middle - 40, 0) : middle + 40], axis=1)

    paper = (red - 190).clip(0, 30) * (red - blue > 60)  # brighter than juice, and yellow
    label_y, label_x = best_box(paper, 135, 135)
    around = ndimage.grey_closing(green, 45)
    ink = (green < 0.6 * around) & (around > 130)  # dark marks on bright paper
    icon_y, icon_x = centre(ink[label_y - 52 : label_y + 53, label_x - 52 : label_x + 53])
    ink[: label_y + 68] = False
    text_y, text_x = best_box(ink.astype(np.float32), 24, 120)
    return {
        "level": (neck > 65).sum(),
        "label_x": label_x - middle,
        "label_y": label_y,
        "icon_x": icon_x,
        "icon_y": icon_y,
        "text_x": text_x - middle,
        "text_y": text_y,
    }


def best_box(plane, height, width):
    """The centre of the box of that size which stands out most from its margin."""
    inside = ndimage.uniform_filter(plane, (height, width))
    with_margin = ndimage.uniform_filter(plane, (height + 16, width + 16))
    return np.unravel_index((inside - with_margin).argmax(), plane.shape)


def centre(marks):
    """The middle of the marks' extent, from the middle of the array."""
    if not marks.any():
        return 0, 0
    return np.quantile(np.argwhere(marks), [0.02, 0.98], axis=0).mean(0) - np.array(marks.shape) / 2


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=nn.words.DEFAULT_MODEL, help="an image-text model")
    args = parser.parse_args(argv)
    rules = mlnood.Rules.load(HERE / "juice_bottles.rules")
    prompts, train = HERE / "juice_bottles.toml", args.folder / "train/good"
    learned = nn.learn(rules, train, prompts, measure=measure, model=args.model)
    network, detector = learned.network, learned.detector

    kinds = [path for path in sorted(args.folder.glob("test/*/")) if path.name != "good"]
    fault_files = nn.ImageFiles(kinds, network.prepare)
    good = nn.collect(network, nn.ImageFiles(args.folder / "test/good", network.prepare))
    faults = nn.collect(network, fault_files)
    for path, why in zip(fault_files.paths, detector.explain(faults), strict=True):
        broken = [f"breaks '{term.label}', as {term.reason}" for term in why.broken]
        print(f"{path.parent.name}/{path.name}, p = {why.p_value:.3f}:")
        print(*(f"    {line}" for line in broken or [why.reason]), sep="\n")

    control = mlnood.Detector(None, target=network.target).fit(learned.calibration)
    plain = mlnood.evaluate(control.score(good), control.score(faults))
    result = mlnood.evaluate(detector.score(good), detector.score(faults))
    print(f"\nWithout rules: {100 * plain.auroc:.1f}, with FPR95 {100 * plain.fpr95:.1f}")
    print(f"With them, FPR95 is {100 * result.fpr95:.1f}")
    print(f"AUROC {100 * result.auroc:.1f}")
    return result


if __name__ == "__main__":
    main()
