"""Scripted discovery: plant three rules among eight concepts, and find them again in three ways."""

import tempfile
from pathlib import Path

import torch

import mlnood

CONCEPTS = ["rain", "wet", "umbrella", "day", "lamps_on", "crowd", "bus", "dog"]
declarations = mlnood.Rules.parse("\n".join(f"concept {name}" for name in CONCEPTS))
street = declarations.extend("""
    rain -> wet @ 4
    umbrella -> rain @ 3
    day xor lamps_on @ 3
""")


def outputs(rules, rows, seed):
    """What a good but unsure network would say about worlds that follow these rules."""
    noise = torch.Generator().manual_seed(seed)
    return {
        f"{name}_logits": 8 * (truth.float() - 0.5) + torch.randn(rows, generator=noise)
        for name, truth in mlnood.MLN(rules).sample(rows, seed=seed).items()
    }


train, inliers, test = (outputs(street, 2000, seed) for seed in range(3))
outliers, test_outliers = (outputs(declarations, 1000, seed) for seed in (3, 4))

searches = {
    "Against outliers": mlnood.discover(declarations, train, inliers, outliers),
    "With no outliers": mlnood.discover(declarations, train, inliers),
    "The paper's pass": mlnood.discover(declarations, train, inliers, outliers, method="paper"),
}
for title, found in searches.items():
    result = mlnood.evaluate(found.detector.score(test), found.detector.score(test_outliers))
    print(f"{title}: test AUROC {result.auroc:.3f}, FPR95 {result.fpr95:.3f}\n\n{found}\n")

found = searches["Against outliers"]
print(found.trace, end="\n\n")
with tempfile.TemporaryDirectory() as folder:
    found.save(Path(folder, "street.rules"))
    print(Path(folder, "street.rules").read_text())
