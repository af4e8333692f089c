"""Friends and smokers (Richardson and Domingos, 2006): queries, learning and explanation."""

import numpy as np

import mlnood

rules = mlnood.Rules.parse("""
domain person: {a, b, c, d}
concept smokes(person)
concept cancer(person)
concept friends(person, person)

smoking_harms: smokes(p) -> cancer(p)
friends_alike: friends(p, q) -> (smokes(p) <-> smokes(q))
""")
truth = mlnood.MLN(rules.with_weights([1.5, 1.1]))
print(f"log Z = {truth.log_partition():.4f}")
print(f"P(b has cancer) = {truth.probability('cancer(b)'):.3f}")
given = "smokes(a) and friends(a, b)"
print(f"P(b has cancer | {given}) = {truth.probability('cancer(b)', given):.3f}\n")

learned = mlnood.MLN(rules).fit(truth.sample(20_000, seed=0))
print(learned.fit_result, end="\n\n")

# One group, in which a smokes and is the friend of b, who does not.
friends = np.zeros((1, 4, 4), bool)
friends[0, 0, 1] = True
group = {"smokes": [[1, 0, 0, 0]], "cancer": [[1, 0, 0, 0]], "friends": friends}
print(learned.explain(group)[0])
