"""The rule language, from text to decision diagrams. Nothing here imports torch.

parser      text (`source`) -> syntax tree (`syntax`), by grammars/rules.lark; `hints` words errors
templates   a line with `each` -> one tree for each value
resolve     syntax tree -> sympy formula (`formula`), over declared names (`vocabulary`, `scope`)
geometry    the names that are built in beside a domain of detections
budget      how large the groundings would be, before they are made; `limits` says how large may be
ground      formula -> one shape (`shapes`) for each binding of its variables
quantities  arithmetic on numbers -> a quantity and its thresholds, split into `cases` if need be
diagrams    shape -> decision diagram
assembly    the groundings of all rules -> one `program`, which `conditioning` can cut down
reader      all of these in turn, for a file, its includes and its `name_files`
rule, rules what users get from it
joins       grounding together with the evidence, into arrays (`bundle`)
printing    formulas and declarations -> text

For people who write rules there are `lint` with `redundancy`, `satisfy` and `stand_ins`,
`examples`, `counterexample` and `layout`. `alchemy` and `dimacs` import other tools' files.
"""

from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules
from mlnood.logic.syntax import Prior, quote

__all__ = ["Prior", "Rule", "Rules", "quote"]
