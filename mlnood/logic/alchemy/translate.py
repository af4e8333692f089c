"""Alchemy's formulas in the rule language."""

from itertools import chain, count

from mlnood.logic import syntax as s
from mlnood.logic.alchemy.model import Model, bare, is_variable
from mlnood.logic.source import Mistake, Source


class Translation:
    """One formula in the rule language."""

    def __init__(self, model: Model, source: Source) -> None:
        self.model, self.source = model, source
        self.names: dict[str, str] = {}  # of the variables
        self.free: dict[str, str | None] = {}  # with their types, where a predicate shows them
        self.templates: dict[str, None] = {}

    def rule(self, formula: s.Node) -> str:
        body = self._node(formula, self.free, set())
        each = self._binders({name: self.free[name] for name in self.templates})
        rest = self._binders({k: v for k, v in self.free.items() if k not in self.templates})
        if not all(map(self._may_stay_free, rest)):
            body = s.Quantified("forall", rest, body, None, 0)
        return f"each {s.show_binders(each)}: {s.show(body)}" if each else s.show(body)

    def _may_stay_free(self, binder: s.Binder) -> bool:
        """A free variable must be one letter, and an argument; any other needs its forall."""
        name, kind = binder
        predicates = self.model.predicates.values()
        value_types = {each.types[each.value] for each in predicates if each.value is not None}
        is_value = isinstance(kind, s.Name) and kind.text in value_types
        return bool(s.VARIABLE.fullmatch(name.text)) and not is_value

    def _binders(self, types: dict[str, str | None]) -> tuple[s.Binder, ...]:
        return tuple(
            s.Binder(s.Name(self._variable(name), 0), s.Name(kind, 0) if kind else None)
            for name, kind in types.items()
            if kind is None or kind != self.model.input
        )

    def _variable(self, name: str) -> str:
        """Case no longer tells a variable from a constant, so one that clashes gets a number."""
        if name not in self.names:
            stem = "".join(c for c in name.casefold() if c.isascii() and (c.isalnum() or c == "_"))
            taken = {*s.KEYWORDS, *self.names.values(), "true", "false"}
            taken |= {predicate.name for predicate in self.model.predicates.values()}
            if not stem[:1].isalpha():
                stem = "x"
            for option in chain([stem], (f"{stem}{number}" for number in count(1))):
                is_constant = any(option in constants for constants in self.model.types.values())
                if option not in taken and not is_constant:
                    self.names[name] = option
                    break
        return self.names[name]

    def _node(self, node: s.Node, types: dict[str, str | None], bound: set[str]) -> s.Node:
        """`types` collects the variables that `node` leaves unbound."""
        match node:
            case s.Chain((operator,), operands) if s.PRECEDENCE[operator] == s.PRECEDENCE["="]:
                return node._replace(operands=tuple(self._term(x, None, types) for x in operands))
            case s.Chain(_, operands):
                return node._replace(operands=tuple(self._node(x, types, bound) for x in operands))
            case s.Unary(_, operand):
                return node._replace(operand=self._node(operand, types, bound))
            case s.Quantified(_, binders, body):
                names, inner = [binder.name.text for binder in binders], dict[str, str | None]()
                body = self._node(body, inner, bound | set(names))
                own = self._binders({name: inner.pop(name) for name in names if name in inner})
                for name, kind in inner.items():
                    self._term(s.Name(name, node.at), kind, types)
                return node._replace(binders=own, body=body) if own else body
            case s.Call() | s.Name():
                return self._atom(node, types, bound)
        raise Mistake(self.source, node.at, "a formula must stand here")

    def _atom(self, atom: s.Call | s.Name, types: dict[str, str | None], bound: set[str]) -> s.Node:
        predicate, terms = self.model.predicate(self.source, atom), []
        for kind, argument in zip(predicate.types, s.children(atom), strict=True):
            term = bare(argument)
            if isinstance(argument, s.Unary):
                variable = term.text if isinstance(term, s.Name) and is_variable(term) else None
                is_free = variable not in bound and kind != self.model.input
                if argument.operator == "!" or variable is None or not is_free:
                    message = "'!' belongs in a declaration, and '+' on a free variable of a domain"
                    raise Mistake(self.source, argument.at, message)
                self.templates[variable] = None
            terms.append(self._term(term, kind, types))
            inputs = [name for name, known in types.items() if known and known == self.model.input]
            if kind == self.model.input and (inputs[1:] or not is_variable(term)):
                message = f"each '{kind}' is one input, so a formula cannot name or relate them"
                raise Mistake(self.source, term.at, f"{message}; list them, and leave out --rows")
        name = s.Name(predicate.name, 0)
        arguments = tuple(terms[i] for i in self.model.axes(predicate))
        read = s.Call(name, arguments, 0) if arguments else name
        if predicate.value is None:
            return read
        return s.Chain(("=",), (read, terms[predicate.value]), 0)

    def _term(self, node: s.Node, kind: str | None, types: dict[str, str | None]) -> s.Node:
        if not isinstance(node, s.Name):
            return node
        if not is_variable(node):
            by_type = self.model.constant_names
            known_names = [by_type[kind]] if kind in by_type else by_type.values()
            found = (names[node.text] for names in known_names if node.text in names)
            return s.Name(next(found, node.text.casefold()), 0)
        known = types.get(node.text) or kind
        types[node.text] = known
        if kind and known != kind:
            raise Mistake(self.source, node.at, f"'{node.text}' is both a {known} and a {kind}")
        return s.Name(self._variable(node.text), 0)
