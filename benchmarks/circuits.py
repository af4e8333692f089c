"""The expected reading beside PySDD with KLay (pip install pysdd klaycircuits).

The peer gets the kindest terms we found: the real semiring, a Boolean for just the values that a
rule names where that is exact, and its best batch size, with or without torch.compile.
"""

import json
import operator
from functools import reduce

import klay
import torch
from common import DATA, arrays, seconds, show
from pysdd.sdd import SddManager, Vtree

from mlnood import MLN, Rules
from mlnood.files import shipped


def manager(variables):
    return SddManager.from_vtree(Vtree(variables, vtree_type="right"))


def module(formulas, compiled):
    circuit = klay.Circuit()
    for formula in formulas:
        circuit.add_sdd(formula)
    return circuit.to_torch_module(semiring="real", compile=compiled)


def signs_peer(compiled):
    facts = json.loads((DATA / "gtsrb/concepts.json").read_text())
    values, sdd = facts["concepts"], manager(52)
    broken = []
    for index, sign in enumerate(values["class"]):
        color = sdd.literal(44 + values["color"].index(facts["knowledge"][sign]["color"]))
        shape = sdd.literal(48 + values["shape"].index(facts["knowledge"][sign]["shape"]))
        broken.append(sdd.literal(1 + index) & ~(color & shape))
    circuit = module(broken, compiled)

    def score(data):
        probs = torch.cat([column.softmax(1) for column in data.values()], 1)
        return circuit(probs, 1 - probs).sum(1)

    return score


def digits_peer(digits, total, compiled):
    """A digit is nine choices, "is it v, given that it is at least v?", which are independent."""
    sdd = manager(9 * digits)
    sums = {0: sdd.true()}
    for slot in reversed(range(digits)):
        choices = [sdd.literal(9 * slot + value + 1) for value in range(9)] + [sdd.true()]
        equals = [reduce(operator.and_, (~c for c in choices[:v]), choices[v]) for v in range(10)]
        following = {}
        for partial, formula in sums.items():
            for value in range(min(10, total - partial + 1)):
                earlier = following.get(partial + value, sdd.false())
                following[partial + value] = earlier | (equals[value] & formula)
        sums = following
    circuit = module([~sums[total]], compiled)

    def score(data):
        probs = data["digit_logits"].softmax(-1)
        choices = (probs / probs.flip(-1).cumsum(-1).flip(-1))[..., :9].flatten(1)
        return circuit(choices, 1 - choices)[:, 0]

    return score


def compare(job, text, peer, data):
    rows = len(next(iter(data.values())))

    def build():
        rules = Rules.parse(text)
        return MLN(rules.with_weights([1] * len(rules)))

    def batched(score, size):
        cuts = range(0, rows, size)
        return torch.cat([score({k: v[i : i + size] for k, v in data.items()}) for i in cuts])

    mln, plain = build(), peer(False)
    torch.testing.assert_close(mln.score(data).float(), batched(plain, 1000), rtol=1e-3, atol=1e-4)
    eager, size = min((seconds(lambda s=s: batched(plain, s), 2), s) for s in (250, 1000, 5000))
    compiled = peer(True)
    theirs = {
        "excluded": min(eager, seconds(lambda: batched(compiled, size), 3)),
        "included": seconds(lambda: batched(peer(False), size), 2),
    }
    ours = {
        "excluded": seconds(lambda: mln.score(data)),
        "included": seconds(lambda: build().score(data)),
    }
    for compilation, time in ours.items():
        yield {
            "rules": job,
            "rows": rows,
            "compilation": compilation,
            "ours (ms)": 1e3 * time,
            "KLay (ms)": 1e3 * theirs[compilation],
            "times faster": theirs[compilation] / time,
            "target": 2,
        }


def main():
    arrays("gtsrb", "val")
    torch.manual_seed(0)
    sizes = {"class": 43, "color": 4, "shape": 5}
    text = (shipped("rules") / "gtsrb.rules").read_text()
    records = []
    for rows in (20_000, 200_000):
        data = {f"{name}_logits": torch.randn(rows, size) for name, size in sizes.items()}
        records += compare("traffic signs", text, signs_peer, data)
    for digits, total in [(4, 20), (20, 90)]:
        text = f"domain slot: 1..{digits}\nconcept digit(slot): 0..9\n"
        text += f"sum(digit(s) for s in slot) = {total}"
        records += compare(
            f"sum of {digits} digits",
            text,
            lambda compiled, d=digits, t=total: digits_peer(d, t, compiled),
            {"digit_logits": torch.randn(20_000, digits, 10)},
        )
    show("The expected reading", records)


if __name__ == "__main__":
    main()
