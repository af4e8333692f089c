"""Rules about scenes, in which all is given but whether each box is real.

facts       what the rules read of some scenes, as arrays; `geometry` gives the built-in names
analysis    what a formula's shape tells: its quantifiers, and the conditions that prune them
evaluation  formulas on many bindings at once, when every box is real
grounding   a rule -> a decision diagram over doubtful boxes for each grounding that can be false
diagrams    all those diagrams in one pool: the probability of being false, and its slopes
posterior   the probability that each box is real
learning    weights, from ordinary scenes or from labels
results     the table of boxes, and explanations
compiled    `SceneRules`, which `MLN` and `Detector` call
"""
