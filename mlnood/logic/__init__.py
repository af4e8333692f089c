"""The rule language, from text to decision diagrams. Nothing here imports torch.

parser      text -> syntax tree (`syntax`), by grammars/rules.lark
resolve     syntax tree -> formula over declared concepts (`terms`, `vocabulary`, `scope`)
ground      formula -> one shape for each binding of its variables
diagrams    shape -> sympy formula -> decision diagram (`program`)
    reader      all of these in turn, for a file and its includes, giving `Rules`

For people who write rules there are `hints`, `lint`, `satisfy`, `layout` and `alchemy`.
"""

from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules
from mlnood.logic.syntax import Prior, quote

__all__ = ["Prior", "Rule", "Rules", "quote"]
