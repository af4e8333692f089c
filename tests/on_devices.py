"""The public calls with their rows on a simulated accelerator. `test_devices.py` runs this file.

The simulation changes torch for the whole process, so it needs a process of its own.
"""

import sys
import warnings

import simdevice  # noqa: F401
import torch
from signs import HEAD, RULES, signs

import mlnood
from mlnood import MLN, Detector, Rules, nn

warnings.simplefilter("ignore")
rules = Rules.parse(RULES)
ON_CPU = {name: torch.tensor(array) for name, array in signs(120, 0).items()}
ON_DEVICE = {name: column.to("sim") for name, column in ON_CPU.items()}
detector, mln = Detector(rules).fit(ON_CPU), MLN(rules).fit(ON_CPU)
module = detector.module()


def watched(rows):
    monitor = detector.monitor()
    monitor.update(rows)
    return [record["evidence"] for record in monitor.records()]


def trained(rows):
    backbone = torch.nn.Identity().to(rows["features"].device)
    network = nn.train(rules[:0], backbone, (rows["features"], labels(rows)), frozen=True)
    return nn.collect(network, rows["features"])["class_logits"].argmax(1)


def labels(rows):
    found = {name: rows[f"{name}_logits"].argmax(1) for name in ("class", "color")}
    return found | {"lit": rows["lit_logits"] > 0}


CALLS = {
    "Detector.fit": lambda rows: Detector(rules).fit(rows, head=HEAD).score(rows),
    "calibrate": lambda rows: Detector(rules, "energy").fit(ON_CPU).calibrate(rows).score(rows),
    "predict": lambda rows: detector.predict(rows, fdr=0.5),
    "explain": lambda rows: detector.explain(rows, top=1)[0].score,
    "drift": lambda rows: detector.drift(rows).p_value,
    "monitor": watched,
    "compare": lambda rows: detector.compare(rows, {"odd": ON_CPU}, refine="rtl").mean(),
    "refined": lambda rows: detector.refined(rows).score,
    "module": lambda rows: module.to(rows["features"].device)(rows)[0],
    "MLN.fit": lambda rows: MLN(rules).fit(rows).weights,
    "MLN.score": lambda rows: mln.score(rows, "map"),
    "MLN.infer": lambda rows: mln.infer(rows)["class_probs"],
    "MLN.surprise": lambda rows: mln.surprise(rows)["color"],
    "MLN.sample": lambda _: mln.sample(5)["class"],
    "evaluate": lambda rows: mlnood.evaluate(rows["lit_logits"], rows["lit_logits"] + 1).auroc,
    "rtl_plus": lambda rows: mlnood.rtl_plus(rows["features"], rows["lit_logits"]),
    "refine": lambda rows: mlnood.refine(rows["features"], rows["lit_logits"]),
    "posterior": lambda rows: mlnood.posterior(rules, rows, method="laplace").samples.mean(0),
    "discover": lambda rows: len(mlnood.discover(rules[:0], labels(rows)).rules),
    "RuleLoss": lambda rows: nn.RuleLoss(rules)(rows),
    "nn.train": trained,
}


def as_numbers(result):
    if isinstance(result, torch.Tensor):
        return result.detach().cpu().double()
    return torch.tensor(result, dtype=torch.float64, device="cpu")


expected = {name: as_numbers(call(ON_CPU)) for name, call in CALLS.items()}
if "as the default" in sys.argv:
    torch.set_default_device("sim")
for name, call in CALLS.items():
    try:
        found = as_numbers(call(ON_DEVICE))
        print(name, "ok" if torch.allclose(found, expected[name], 1e-2, 1e-2) else "differs")
    except Exception as error:
        print(name, "failed:", repr(error)[:200])
