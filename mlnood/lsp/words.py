"""A rule in plain English, for a reader who does not know the signs."""

from mlnood.logic import syntax as s

_COMPARISONS = {"=": "is", "!=": "is not", "<": "is less than", "<=": "is at most"}
_COMPARISONS |= {">": "is more than", ">=": "is at least"}
_JOINS = {"and": " and ", "or": " or ", "<->": " exactly when "}


def sentence(line: s.RuleLine) -> str:
    text = _claim(line.formula)
    if line.each:
        text = f"one rule for each {s.show_binders(line.each)}: {text}"
    return f"In words: {text}."


def _claim(node: s.Node) -> str:
    match node:
        case s.Chain(("->", *_), (*premises, conclusion)):
            condition = _part(premises[0], "and", "or")
            if premises[1:]:
                condition = " and ".join(_part(premise, "and") for premise in premises)
            return f"if {condition}, then {_part(conclusion, 'and', 'or')}"
        case s.Chain(("xor",), (first, second)):
            return f"either {_part(first)} or {_part(second)}, but not both"
        case s.Chain(("xor", *_), operands):
            return f"an odd number of these hold: {'; '.join(map(_part, operands))}"
        case s.Chain(("<->", "<->", *_), (first, *rest)):
            others = s.Chain(node.operators[1:], tuple(rest), node.at)
            return f"{_part(first)} exactly when {_part(others)}"
        case s.Chain((operator, *_), operands) if operator in _JOINS:
            return _JOINS[operator].join(map(_part, operands))
        case s.Chain(operators, operands) if operators[0] in _COMPARISONS:
            links = zip(operands, operators, operands[1:], strict=False)
            claims = (f"{_term(a)} {_COMPARISONS[sign]} {_term(b)}" for a, sign, b in links)
            return " and ".join(claims)
        case s.Unary("not", s.Name() | s.Call() as operand):
            return f"{s.show(operand)} does not hold"
        case s.Unary("not", operand):
            return f"it is false that {_part(operand)}"
        case s.Member(operand, choices, negated):
            return f"{_term(operand)} is {'none' if negated else 'one'} of {s.show(choices)}"
        case s.Quantified("forall" | "exists" as kind, binders, body):
            amount = "every" if kind == "forall" else "some"
            return f"for {amount} {s.show_binders(binders)}, {_claim(body)}"
    return f"{s.show(node)} holds"


def _part(node: s.Node, *clear: str) -> str:
    """A claim inside another. English has no precedence, so a compound one gets brackets."""
    if isinstance(node, s.Chain):
        operator = node.operators[0]
        is_simple = operator in clear or (operator in _COMPARISONS and len(node.operators) == 1)
    elif isinstance(node, s.Unary):
        is_simple = isinstance(node.operand, s.Name | s.Call)
    else:
        is_simple = not isinstance(node, s.Quantified)
    return _claim(node) if is_simple else f"({_claim(node)})"


def _term(node: s.Node) -> str:
    if isinstance(node, s.Quantified) and node.kind == "count" and not node.condition:
        return f"the number of {s.show_binders(node.binders)} for which {_part(node.body)}"
    return s.show(node, s.PRECEDENCE["+"])
