"""The rule language, from text to decision diagrams. Nothing here imports torch.

parser      text -> syntax tree (`syntax`), by grammars/rules.lark
resolve     syntax tree -> formula over declared concepts (`terms`, `vocabulary`)
ground      formula -> one shape for each binding of its variables
diagrams    shape -> sympy formula -> decision diagram (`program`)
"""

from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules
from mlnood.logic.syntax import Prior, quote

__all__ = ["Prior", "Rule", "Rules", "quote"]
