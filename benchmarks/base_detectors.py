"""Feature detectors against pytorch-ood 0.4.0, on synthetic features of 43 classes.

    python benchmarks/base_detectors.py [SHARE]     SHARE < 1 uses that share of the rows

Both sides get the same features, labels and head, and compute the logits themselves.
"""

import sys
from pathlib import Path

import torch
from common import seconds, show
from scipy.stats import spearmanr

from mlnood.baselines import BASES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from peer import pytorch_ood

CLASSES, TARGET = 43, 2
# Features: (rows to fit, rows to score). The traffic signs have 35,000 and 13,000.
SIZES = {128: (35_000, 13_000), 2048: (35_000, 2_000)}


def synthetic(width, rows):
    torch.manual_seed(0)
    means, mixing = torch.randn(CLASSES, width), torch.randn(32, width) / 8
    labels = torch.arange(rows) % CLASSES
    noise = torch.randn(rows, 32) @ mixing + 0.3 * torch.randn(rows, width)
    head = torch.nn.Linear(width, CLASSES).requires_grad_(False)
    head.weight.copy_(20 * means / width)
    return (means[labels] + noise * (0.5 + torch.rand(rows, 1))).relu(), labels, head


def race(name, peer, train, labels, test, head):
    ours, found = BASES[name](), {}
    jobs = {
        "fit": lambda: ours.fit({"features": train, "class_labels": labels}, head=head),
        "score": lambda: found.update(ours=ours.score({"features": test})),
        "peer fit": lambda: peer.fit_features(train, labels),
        "peer score": lambda: found.update(peer=peer.predict_features(test)),
    }
    times = {}
    for job, run in jobs.items():
        first = seconds(run, 1)
        times[job] = first if first > 1 else min(first, seconds(run, 4))
    both = (times["peer fit"] + times["peer score"]) / (times["fit"] + times["score"])
    return {
        "features": train.shape[1],
        "detector": name,
        **times,
        "fit ratio": times["peer fit"] / times["fit"],
        "score ratio": times["peer score"] / times["score"],
        "both": both,
        "target": TARGET,
        "rank correlation": f"{spearmanr(found['ours'], found['peer']).statistic:.5f}",
    }


def main(share):
    theirs = pytorch_ood()
    if theirs is None:
        print("skipped: pip install --no-deps pytorch-ood==0.4.0")
        return
    records = []
    for width, sizes in SIZES.items():
        fit_rows, score_rows = (int(share * rows) for rows in sizes)
        features, labels, head = synthetic(width, fit_rows + score_rows)
        peers = {
            "mahalanobis": theirs.Mahalanobis(None),
            "vim": theirs.ViM(None, min(width // 2, 1000), head.weight, head.bias),
            "she": theirs.SHE(None, head),
            "knn": theirs.KNN(None),
        }
        train, test = features.split([fit_rows, score_rows])
        records += [race(*peer, train, labels[:fit_rows], test, head) for peer in peers.items()]
    show("Seconds, and how many times faster than pytorch-ood", records, floats=".3g")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
