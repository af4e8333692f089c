"""How large rules may be. Each limit is far above real use, and is checked before the work."""

FILE_BYTES = 8 * 2**20  # of one file or text
INCLUDE_DEPTH = 32
NESTING = 64  # operators inside operators, through definitions too; a flat chain is one level
DIGITS = 18  # of a whole number
VALUES = 100_000  # of one concept, domain or list
ALL_VALUES = 2_000_000  # that all declarations list, or that one formula reads
ATOMS = 2_000_000
RULES = 200_000  # with templates expanded
GROUNDINGS = 2_000_000  # of all rules together
EAGER_GROUNDINGS = 10_000  # of a rule beside given relations; a larger one waits for its evidence
DEFINED_TERMS = 50_000  # that the definitions in one formula stand for
FORMULA_SIZE = 500_000  # terms of one grounding, with definitions and quantifiers expanded
PROGRAM_SIZE = 30_000_000  # terms of all groundings together
DIAGRAM_STEPS = 1_000_000  # transitions visited while building one decision diagram
QUANTITIES = 200_000  # that rules compare with thresholds
THRESHOLDS = 2_000  # on one quantity
CASES = 4_096  # combinations of the whole numbers that one comparison of real numbers reads
RULE_CASES = 200_000  # the same, in all groundings of one rule
EVIDENCE = 100_000_000  # cells of a data set imported from Alchemy
ERRORS = 50  # reported in one run

# Past these, the search for conflicts and repeats gives up; the rules themselves still load.
SOLVER_CONFLICTS = 50_000  # dead ends that the SAT solver may meet
CONFLICT_SIZE = 1_000  # rules of one conflict that are tested for being spare
SMALL_ATOMS, SMALL_WORLDS = 6, 50_000  # of a grounding that is compared with every other
FEW_BREACHES = 100  # smallest ways to break one such grounding
MANY_BREACHES = 30_000  # of all the rules that have more; past this they all count as larger
NEIGHBOURS = 16  # earlier rules over the same atoms that a larger one is compared with


class TooLarge(Exception):
    """A rule is past a limit. Whoever knows which puts its name before the message."""
