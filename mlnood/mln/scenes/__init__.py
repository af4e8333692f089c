"""Rules about scenes, in which the doubt is which boxes are real, and perhaps what they are.

facts        what the rules read of some scenes, as arrays; `geometry` gives the built-in names
analysis     what a formula's shape tells: its quantifiers, and the conditions that prune them
evaluation   formulas on many bindings at once
worlds       the bindings, by joins; `touching` finds the pairs of boxes that can overlap
grounding    a rule -> a decision diagram over doubtful boxes for each grounding that can be false
diagrams     all those diagrams in one pool: the probability of being false, and its slopes
clusters     the boxes that groundings link, and the worlds of a few such boxes
posterior    the probability that each box is real
best         the most probable world; `programming` finds it for a large cluster
learning     weights, from ordinary scenes or from labels
results      the tables of boxes, and explanations, for which `wording` has the words
compiled     `SceneRules`, which does all this for one chunk of images
calls        `SceneCalls`, which streams it for `MLN`
"""
