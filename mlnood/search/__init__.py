"""Constraint discovery: which rules tell inliers from outliers, or describe the inliers?

literals, generate   candidates as rows of literals, and the lists of them
candidates, sets     the rules to try, and the rows to try them on
metric               how scores of inliers and outliers are compared
paper, refits        the published greedy pass; every refit of a batch done at once
contrast, stepwise   logistic weights against outliers, best first, with removals and swaps
labelled             the inliers and outliers that `contrast` fits, in folds
density/             the search without outliers
scenes               the search over detections
figures              how often a rule applies, its confidence and its lift
job, clock           what a search is given; its progress and time limit
run                  `discover`
write_up, result     from the chosen candidates to what it returns
"""

from mlnood.search.result import Discovery, Finding, Step, Trace
from mlnood.search.run import discover

__all__ = ["Discovery", "Finding", "Step", "Trace", "discover"]
