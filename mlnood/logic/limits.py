"""How large rules may be. Each limit is far above real use, and is checked before the work."""

FILE_BYTES = 8 * 2**20  # of one file or text
INCLUDE_DEPTH = 32
NESTING = 64  # operators inside operators, through definitions too; a flat chain is one level
DIGITS = 18  # of a whole number
VALUES = 100_000  # of one concept, domain or list
ATOMS = 2_000_000
RULES = 200_000  # with templates expanded
GROUNDINGS = 2_000_000  # of all rules together
FORMULA_SIZE = 200_000  # terms of one grounding, with definitions and quantifiers expanded
PROGRAM_SIZE = 30_000_000  # terms of all groundings together
DIAGRAM_STEPS = 1_000_000  # transitions visited while building one decision diagram
ERRORS = 50  # reported in one run
