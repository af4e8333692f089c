"""The whole job on synthetic traffic signs: draw, train, fit, score, explain."""

import shlex
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from mlnood import nn
from mlnood.data import write
from mlnood.demo import picture
from mlnood.demo.folder import claim, save_image
from mlnood.demo.signs import ORDINARY, OUTLIERS, Sign, photograph
from mlnood.detector import Detector
from mlnood.detector.comparison import Comparison
from mlnood.display import printable
from mlnood.files import PathLike, write_text
from mlnood.logic import Rules
from mlnood.nn.batches import seeded

RULES = Path(__file__).with_name("signs.rules")
SHOWN = {
    "stop sign": Sign("stop", "red", "octagon"),
    "blue stop sign": Sign("stop", "blue", "octagon"),
    "red parking sign": Sign("parking", "red", "square"),
    "diamond hospital sign": Sign("hospital", "blue", "diamond"),
    "unknown symbol": Sign("?", "red", "octagon"),
}
_SIZES = {"train": 2700, "val": 1800, "test": 900}


class _Photographs(NamedTuple):
    ordinary: dict[str, tuple[Tensor, Tensor]]  # images and their classes, for each of `_SIZES`
    outliers: dict[str, Tensor]
    shown: Tensor  # one for each of `SHOWN`

    @property
    def sets(self) -> dict[str, Any]:
        return {**self.ordinary, **self.outliers}


def run(output: PathLike = "demo-output", seed: int = 0) -> Comparison:
    """Tell the story on standard output, and leave its files in the folder `output`."""
    folder = claim(Path(output))
    rules = Rules.load(RULES)
    photographs = _draw(rules, seed)
    network = _train(rules, photographs, seed)
    data = {name: nn.collect(network, inputs) for name, inputs in photographs.sets.items()}
    _tell_accuracy(rules, data["test"])
    detector, comparison = _fit_and_compare(rules, data)
    cases = _explain(network, detector, photographs.shown)

    write_text(folder / "signs.rules", RULES.read_text(encoding="utf-8"))
    network.save(folder / "signs.network")
    detector.save(folder / "signs.mlnood")
    for name, columns in data.items():
        write(folder / f"{name}.npz", columns)
    write(folder / "head.npz", data["train"].head or {})
    for case in cases:
        save_image(case.image, folder / f"{case.name.replace(' ', '-')}.png")
    test_images, _ = photographs.ordinary["test"]
    images = {"test": test_images, **photographs.outliers}
    scores = {name: detector.score(data[name]) for name in images}
    picture.draw(folder / "demo.png", cases, images, scores, comparison)
    _next_steps(folder)
    return comparison


def _draw(rules: Rules, seed: int) -> _Photographs:
    _tell(
        "1. Draw. All images here are synthetic, so the figures show how mlnood works, not how "
        f"well it does on photographs. There are {len(ORDINARY)} kinds of sign, each with a rule:"
    )
    print(*(f"     {rule.text}" for rule in rules[:2]), "     ...", sep="\n", flush=True)
    with seeded(seed):
        ordinary = {name: photograph(ORDINARY, count) for name, count in _SIZES.items()}
        outliers = {f"ood-{name}": photograph(signs, 360)[0] for name, signs in OUTLIERS.items()}
        shown, _ = photograph(list(SHOWN.values()), len(SHOWN))
    return _Photographs(ordinary, outliers, shown)


def _train(rules: Rules, photographs: _Photographs, seed: int) -> nn.ConceptNetwork:
    _tell(
        f"2. Train a small network for each concept, on {_SIZES['train']:,} ordinary signs. Only "
        "the class is labelled: the rules supply color and shape. The class and shape networks "
        "see in grey, so that they cannot just go by the color."
    )
    backbones = {
        "class": nn.ConvNet((8, 16, 32, 64), grey=True, seed=seed),
        "color": nn.ConvNet((4, 8, 16), seed=seed),
        "shape": nn.ConvNet((8, 16, 32, 48), grey=True, seed=seed),
    }
    return nn.train(rules, backbones, photographs.ordinary["train"], epochs=4, seed=seed)


def _tell_accuracy(rules: Rules, outputs: nn.Outputs) -> None:
    shares = (f"{name} {share:.1%}" for name, share in nn.accuracy(rules, outputs).items())
    print(f"     Accuracy on new signs: {', '.join(shares)}")


def _fit_and_compare(rules: Rules, data: dict[str, nn.Outputs]) -> tuple[Detector, Comparison]:
    _tell(
        f"3. Fit the rules' weights and the detector on {_SIZES['val']:,} more ordinary signs, "
        "with no outlier. Then score four kinds of impossible image: with base detectors, with the "
        "rules, and with their fusion. AUROC is best at 100; FPR95, the per cent of outliers "
        "missed at 5% false alarms, is best at 0."
    )
    detector = Detector(rules).fit(data["val"], train=data["train"], head=data["train"].head)
    comparison = detector.compare(data["test"], {name: data[f"ood-{name}"] for name in OUTLIERS})
    print(f"\n{comparison}")
    return detector, comparison


def _explain(network: nn.ConceptNetwork, detector: Detector, images: Tensor) -> list[picture.Case]:
    _tell("4. Explain. Network and detector are now one module that takes images.")
    explanations = nn.DetectorModule(network, detector).explain(images)
    cases = list(map(picture.Case.of, SHOWN, images, explanations))
    for case in cases:
        print(f"\n     {case.name}: {case.verdict}")
        print(textwrap.indent(textwrap.fill(case.reason, 92), " " * 7))
    return cases


def _tell(step: str) -> None:
    print(f"\n{textwrap.fill(step, 96, subsequent_indent='   ')}", flush=True)


def _next_steps(folder: Path) -> None:
    print(printable(f"\n5. Open {folder / 'demo.png'}, and try the other commands:\n"))
    print(printable(f"     cd {shlex.quote(str(folder))}"))
    for command in (
        "extract signs.network blue-stop-sign.png --model signs.mlnood",
        "explain signs.mlnood ood-wrong_color.npz --top 3",
        "fit signs.rules val.npz --train train.npz --head head.npz -o mine.mlnood",
        "eval mine.mlnood --id test.npz --ood ood-wrong_shape.npz",
        "score mine.mlnood test.npz -o scores.csv",
    ):
        print(f"     mlnood {command}")
