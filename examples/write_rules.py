"""Write rules, fit a detector on a network's outputs, and ask why a row is an outlier."""

import numpy as np

import mlnood

rules = mlnood.Rules.parse("""
concept class: {stop, give_way, keep_right}
concept color: {red, blue}
concept shape: {octagon, triangle, circle}

stop:       class = stop -> color = red and shape = octagon
give_way:   class = give_way -> color = red and shape = triangle
keep_right: class = keep_right -> color = blue and shape = circle
""")
rng = np.random.default_rng(0)


def outputs(signs):
    """Noisy logits that stand in for three networks. A sign is (class, color, shape)."""
    return {
        f"{concept.name}_logits": 6 * np.eye(len(concept.values))[values]
        + rng.normal(size=(len(signs), len(concept.values)))
        for concept, values in zip(rules.concepts, signs.T, strict=True)
    }


ordinary = np.array([(0, 0, 0), (1, 0, 1), (2, 1, 2)]).repeat(500, axis=0)
blue_stop = np.array([(0, 1, 0)]).repeat(200, axis=0)

detector = mlnood.Detector(rules).fit(outputs(ordinary))
print(detector.mln.fit_result, end="\n\n")
print(detector.compare(outputs(ordinary), {"blue stop signs": outputs(blue_stop)}), end="\n\n")
print(detector.explain(outputs(blue_stop))[0])
