"""Network outputs for worlds that follow known rules, and a way to compare rules by meaning."""

import itertools

import torch

from mlnood import MLN, Rules

DECLARED = Rules.parse("\n".join(f"concept {name}" for name in "abcdefg"))
PLANTED = DECLARED.extend("a -> b @ 4\nc xor d @ 3\ne or f @ 3")


def outputs(rules, rows, seed, margin=8.0):
    noise, data = torch.Generator().manual_seed(seed), {}
    for name, truth in MLN(rules).sample(rows, seed=seed).items():
        concept = rules.concept(name)
        if concept.boolean:
            signal = truth.float() - 0.5
        else:
            signal = torch.nn.functional.one_hot(truth, len(concept.values)).float()
        data[f"{name}_logits"] = margin * signal + torch.randn(signal.shape, generator=noise)
    return data


def splits(rules, rows=600, seed=0):
    """Training rows, inliers, and outliers that follow no rule."""
    inside = [outputs(rules, rows, seed + offset) for offset in (0, 1000)]
    return *inside, outputs(rules[:0], rows, seed + 2000)


def meanings(rules):
    """Each rule's truth table, for concepts without arguments."""
    worlds = torch.tensor([*itertools.product(*(range(len(c.values)) for c in rules.concepts))])
    data = {concept.name: worlds[:, at] for at, concept in enumerate(rules.concepts)}
    return [tuple(column.tolist()) for column in MLN(rules).violations(data, "hard").T.int()]
