"""Which traffic-sign rules weigh differently on two sets of a network's outputs?

    python examples/compare_groups.py val.npz test.npz

Each file holds the logits that the shipped `gtsrb` rules read. A rule weighs less where the
networks break it more often, so a difference points to a class that they handle worse there.
"""

import sys
from pathlib import Path

import mlnood
from mlnood.report import plots

if len(sys.argv) != 3:
    sys.exit(__doc__)

rules = mlnood.Rules.shipped("gtsrb")
sets = {Path(path).stem: mlnood.load(path) for path in sys.argv[1:]}
first, second = sets

posterior = mlnood.posterior(rules, sets)
contrast = posterior.contrast(first, second)
print(contrast)

print("\nHow often the rules that differ are broken:")
for index in contrast.differs.nonzero()[:, 0].tolist():
    counts = [
        f"{own.broken[index]:.0f} of {own.rows:,} in {name}"
        for name, own in posterior.groups.items()
    ]
    print(f"  {rules[index].label}: {', '.join(counts)}")

print("\nDo separate weights predict a left-out row better than shared ones?\n")
shared = mlnood.posterior(rules, mlnood.load(sys.argv[1:]))
print(posterior.loo(sets).compare(shared.loo(mlnood.load(sys.argv[1:]))))

plots.groups(posterior).savefig("groups.png")
print("\nSaved groups.png.")
