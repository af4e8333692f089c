from types import SimpleNamespace

import numpy as np
import pytest

import mlnood

# What a name could do to a page or a plot that took it for markup or for mathematics.
HOSTILE = ["<b id=planted>&amp;", "$\\frac{1$ or $x$", "_under</style><script>1</script>"]

RULES = f"""
concept kind: {{stop, go, "{HOSTILE[0]}"}}
concept red
concept round
"{HOSTILE[2]}": kind = stop -> red
"costs $1^^$ or $2": kind = go -> not red
kind = "{HOSTILE[0]}" -> round @ 2
"""


def rows(count, odd, seed):
    """Inliers all but always keep the rules. Outliers' concepts are unrelated, and unsure."""
    random = np.random.default_rng(seed)
    kind = random.integers(3, size=count)
    agree = random.random((2, count)) > (0.5 if odd else 0.02)
    red, round_ = 8.0 * (np.stack([kind == 0, kind == 2]) == agree) - 4
    return {
        "kind_logits": (2 if odd else 6) * np.eye(3)[kind] + random.normal(size=(count, 3)),
        "red_logits": red + random.normal(size=count),
        "round_logits": round_ + random.normal(size=count),
        "image": random.integers(256, size=(count, 6, 8, 3), dtype=np.uint8),
    }


@pytest.fixture(scope="session")
def world():
    rules, fitting = mlnood.Rules.parse(RULES), rows(400, False, 0)
    return SimpleNamespace(
        rules=rules,
        fitting=fitting,
        hostile=HOSTILE,
        detector=mlnood.Detector(rules, base="energy").fit(fitting),
        inliers=rows(300, False, 1),
        outliers={name: rows(80, True, seed) for seed, name in enumerate(HOSTILE, 2)},
    )


@pytest.fixture(scope="session")
def posterior(world):
    return mlnood.posterior(world.rules, world.fitting, "normal", method="laplace", draws=100)
