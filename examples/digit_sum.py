"""Four handwritten digits must sum to 20. Each is an ordinary digit, so only the rule can tell.

The digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import mlnood

rules = mlnood.Rules.parse("""
domain slot: 0..3
concept digit(slot): 0..9
twenty: sum(digit(s) for s in slot) = 20
""")

images, labels = load_digits(return_X_y=True)
train, rest = train_test_split(np.arange(len(labels)), test_size=0.5, random_state=0)
val, test = np.array_split(rest, 2)
network = LogisticRegression(C=10, max_iter=1000).fit(images[train] / 16, labels[train])
logits = network.decision_function(images / 16)
rng = np.random.default_rng(0)


def groups(pool, right):
    """Outputs for a thousand groups of four images, whose sum is or is not 20."""
    drawn = rng.choice(pool, (30_000, 4))
    return {"digit_logits": logits[drawn[(labels[drawn].sum(1) == 20) == right][:1000]]}


detector = mlnood.Detector(rules, base="msp").fit(groups(val, right=True))
wrong = groups(test, right=False)
print(detector.compare(groups(test, right=True), {"wrong sums": wrong}), end="\n\n")
print(detector.explain(wrong)[0])
