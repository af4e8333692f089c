"""The meaning of rules, the slow and obvious way, and random rules to compare on.

The interpreter walks the parsed syntax tree for one world at a time. It shares the parser with
the package, and nothing else: no name resolution, no sympy, no diagrams.
"""

import operator
import re
from fractions import Fraction
from functools import partial, reduce
from itertools import pairwise, product

from hypothesis import strategies as st

from mlnood.logic import syntax as s
from mlnood.logic.parser import parse
from mlnood.logic.source import Mistakes, Source

COMPARISONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}
LEFT_TO_RIGHT = {"and": operator.and_, "or": operator.or_, "xor": operator.ne, "<->": operator.eq}
LEFT_TO_RIGHT |= {"+": operator.add, "-": operator.sub, "*": operator.mul, "%": operator.mod}
LEFT_TO_RIGHT["/"] = lambda above, below: Fraction(above) / below
FUNCTIONS = {"abs": abs, "min": min, "max": max}


def statements(text):
    mistakes = Mistakes()
    lines = parse(Source(text), mistakes)
    mistakes.report()
    return lines


class Reference:
    """Rules from a text without includes. A world is one value index for each of `atoms`.

    The atoms are in the order of their declarations, and the masks of `masked` domains come last.
    Numbers are no atoms: rules that read them are judged on `facts`, with a Fraction for each cell.
    """

    def __init__(self, text, masked=()):
        self.domains, self.concepts, self.defines, self.rules, self.weights = {}, {}, {}, [], []
        self.numbers, self.lookups, self.given, self.open = {}, {}, set(), set()
        for line in statements(text):
            match line:
                case s.DomainLine(name, objects):
                    self.domains[name.text] = self.choices(objects)
                case s.ConceptLine(name, domains, listed, given):
                    values = self.choices(listed) if listed else [False, True]
                    if getattr(listed, "open", False):
                        self.open.add(name.text)
                        values.append("other")
                    self.concepts[name.text] = [domain.text for domain in domains], values
                    self.given |= {name.text} if given else set()
                case s.FlagsLine(_, names):
                    self.concepts |= {name: ([], [False, True]) for name in self.choices(names)}
                case s.NumberLine(name, domains):
                    self.numbers[name.text] = [domain.text for domain in domains], None
                case s.LookupLine(name, _, pairs):
                    self.lookups[name.text] = {key[0]: result[0] for key, result in pairs}
                case s.DefineLine(name, parameters, body):
                    self.defines[name.text] = [parameter.text for parameter in parameters], body
                case s.RuleLine(_, each, formula, weight):
                    for values in product(*(self.choices(choices) for _, choices in each)):
                        filled = {b.name.text: v for b, v in zip(each, values, strict=True)}
                        self.rules.append((formula, filled))
                        self.weights.append(weight)
        for domain in self.domains:
            if domain in masked:
                self.concepts[f"{domain}_mask"] = [domain], [False, True]
        self.declared = self.concepts | self.numbers
        self.atoms = [
            (name, objects)
            for name, (domains, _) in self.concepts.items()
            for objects in product(*(self.domains[domain] for domain in domains))
        ]
        self.sizes = [len(self.concepts[name][1]) for name, _ in self.atoms]
        self.groundings = [self.ground(formula, filled) for formula, filled in self.rules]

    def worlds(self):
        return list(product(*map(range, self.sizes)))

    def truths(self, world):
        """For each rule, the truth of each of its groundings."""
        facts = self.facts(world)
        return [[self.true(*grounding, facts) for grounding in rule] for rule in self.groundings]

    def counts(self, world):
        """The number of true groundings of each rule."""
        return [truths.count(True) for truths in self.truths(world)]

    def violations(self, world):
        """The number of false groundings of each rule."""
        return [truths.count(False) for truths in self.truths(world)]

    def violations_given(self, facts):
        """The same for a value of each atom and each cell of a number, as data would hold it."""
        known = {
            (name, objects): "other"
            if name in self.open and value not in self.concepts[name][1]
            else value
            for (name, objects), value in facts.items()
        }
        return [sum(not self.true(*each, known) for each in rule) for rule in self.groundings]

    def query(self, text):
        """A function from a world to whether every grounding of one formula holds in it."""
        (line,) = statements(text)
        groundings = self.ground(line.formula, {})
        return lambda world: all(self.true(*g, self.facts(world)) for g in groundings)

    def facts(self, world):
        pairs = zip(self.atoms, world, strict=True)
        return {atom: self.concepts[atom[0]][1][index] for atom, index in pairs}

    def true(self, body, scope, needed, facts):
        return not present(needed, facts) or self.value(body, scope, facts)

    def choices(self, node):
        if isinstance(node, s.Name):
            return self.domains.get(node.text) or self.concepts[node.text][1]
        spans = (
            range(x.first.value, x.last.value + 1) if isinstance(x, s.Span) else [x[0]]
            for x in node.items
        )
        return [value for span in spans for value in span]

    def arguments(self, node):
        """Each (name or number, domain) that is an argument in `node` and not bound in it."""
        if isinstance(node, s.Call) and node.name.text in self.declared:
            domains = self.declared[node.name.text][0]
            return [(x[0], domain) for x, domain in zip(node.arguments, domains, strict=False)]
        if isinstance(node, s.Call | s.Name) and (name := head(node)) in self.defines:
            parameters, body = self.defines[name]
            given = dict(zip(parameters, s.children(node), strict=False))
            return [(given[x][0] if x in given else x, d) for x, d in self.arguments(body)]
        bound = [b.name.text for b in node.binders] if isinstance(node, s.Quantified) else []
        found = (pair for child in s.children(node) for pair in self.arguments(child))
        return [(name, domain) for name, domain in found if name not in bound]

    def ranges(self, node):
        """The (name, domain, values) of the variables that a quantifier binds."""
        used = dict(pair for child in s.children(node) for pair in self.arguments(child))
        for name, choices in node.binders:
            named = isinstance(choices, s.Name) and choices.text in self.domains
            domain = choices.text if named else used.get(name.text)
            if choices or domain:  # or else it stands for the input
                yield name.text, domain, self.choices(choices) if choices else self.domains[domain]

    def ground(self, formula, filled):
        """Each grounding's body, variables, and the objects whose absence makes it true."""
        variables, named = [], []
        for name, domain in dict.fromkeys(self.arguments(formula)):
            if filled.get(name, name) in self.domains[domain]:
                named.append((domain, filled.get(name, name)))
            elif re.fullmatch(r"[a-z][0-9]*", name):
                variables.append((name, domain, self.domains[domain]))
        while isinstance(formula, s.Quantified) and formula.kind == "forall":
            variables += self.ranges(formula)
            formula = formula.body
        return [(formula, filled | scope, named + bound) for scope, bound in bindings(variables)]

    def value(self, node, scope, facts):
        value = partial(self.value, scope=scope, facts=facts)
        match node:
            case s.Number(number):
                return Fraction(str(number)) if isinstance(number, float) else number
            case s.Name(name, _, False) if name in scope:
                return scope[name]
            case s.Name() | s.Call() if head(node) in self.defines:
                parameters, body = self.defines[head(node)]
                given = dict(zip(parameters, map(value, s.children(node)), strict=False))
                return self.value(body, given, facts)
            case s.Name() | s.Call() if head(node) in self.declared:
                arity = len(self.declared[head(node)][0])
                return facts[head(node), tuple(map(value, s.children(node)[:arity]))]
            case s.Call(name, [key]) if name.text in self.lookups:
                return self.lookups[name.text][value(key)]
            case s.Call(name, arguments):
                return FUNCTIONS[name.text](*map(value, arguments))
            case s.Name(name):
                return {"true": True, "false": False}.get(name, name)
            case s.Unary(sign, operand):
                return not value(operand) if sign == "not" else -value(operand)
            case s.Member(operand, choices, negated):
                return (value(operand) in self.choices(choices)) != negated
            case s.Chain(("->", *_), operands):
                return reduce(lambda then, given: then or not given, map(value, operands[::-1]))
            case s.Chain(signs, operands) if signs[0] in COMPARISONS:
                links = zip(signs, pairwise(map(value, operands)), strict=True)
                return all(COMPARISONS[sign](*pair) for sign, pair in links)
            case s.Chain(signs, operands):
                result = value(operands[0])
                for sign, operand in zip(signs, operands[1:], strict=True):
                    result = LEFT_TO_RIGHT[sign](result, value(operand))
                return result
            case s.Quantified(kind, _, body, condition):
                return {"forall": all, "exists": any, "count": sum, "sum": sum}[kind](
                    self.value(body, scope | inner, facts)
                    for inner, bound in bindings(list(self.ranges(node)))
                    if present(bound, facts)
                    and (not condition or self.value(condition, scope | inner, facts))
                )


def head(node):
    return (node.name if isinstance(node, s.Call) else node).text


def bindings(variables):
    for values in product(*(values for _, _, values in variables)):
        pairs = list(zip(variables, values, strict=True))
        yield {name: v for (name, _, _), v in pairs}, [(domain, v) for (_, domain, _), v in pairs]


def present(objects, facts):
    return all(facts.get((f"{domain}_mask", (item,)), True) for domain, item in objects)


# Declarations with few worlds, and templates for their truths and numbers. In a template, a
# capital is an object (P a person, S a slot), C a colour and K a small number.
PROPOSITIONAL = (
    "concept a\nconcept b\nconcept c\nconcept color: {red, green, blue}\nconcept level: 1..3\n"
    "define warm = color in {red, green} and not c\n",
    "a;b;c;a(x);warm;color = C;C != color;color in {red, blue};color not in {C};level = 2;a = b",
    "level;1 * a;K",
)
FIRST_ORDER = [
    (
        "domain person: {anna, bob}\nconcept rain\nconcept smokes(person)\n"
        "concept knows(person, person)\ndefine lonely(p) = not exists q: knows(p, q) and p != q\n",
        "rain;smokes(P);smokes(P);knows(P, P);knows(P, P);lonely(P)",
        "1 * smokes(P);K",
    ),
    (
        "domain slot: 0..2\nconcept rain\nconcept digit(slot): {0, 1, 3}\n",
        "rain;digit(S) = 1;digit(S) = digit(S);digit(S) in {0, 3};digit(S) in 1..2",
        "digit(S);digit(S);K",
    ),
    (
        "domain person: {anna, bob}\ndomain slot: 0..1\nconcept hat(person): {red, green, blue}\n"
        "concept holds(person, slot)\n",
        "hat(P) = C;hat(P) != hat(P);holds(P, S);holds(P, S)",
        "1 * holds(P, S);K",
    ),
]
# Numbers, open values and given facts. D is a decimal, of the few that the data also holds.
WITH_NUMBERS = [
    (
        "number u\nnumber v\ngiven number w\nconcept a\ngiven wet\nflags tags: {b, c}\n"
        "concept color: {red, green, blue, ...}\nconcept level: 1..3\n"
        "define heat(color) = {red: 2, green: 1, blue: 0, other: 0}\ndefine gap = abs(u - v)\n",
        "a;wet;b;c;color = C;color = other;heat(color) = 2;u > D;u <= D;D < v;u = D;u != v;w >= D",
        "u;u;v;w;gap;D;D;level;heat(color);1 * wet",
    ),
    (
        "domain person: {anna, bob}\nnumber height(person)\nnumber bar\nconcept smokes(person)\n"
        "given knows(person, person)\ngiven hat(person): {red, green, blue, ...}\n",
        "smokes(P);knows(P, P);hat(P) = C;height(P) > D;height(P) <= height(P);bar < D",
        "height(P);height(P);bar;D;1 * smokes(P)",
    ),
]
DECIMALS = ["0", "0.1", "0.2", "0.3", "0.5", "1", "1.5", "-0.1"]
OBJECTS = {"P": ("person", ["anna", "bob"], "pqr"), "S": ("slot", ["0", "1"], "stu")}


class Writer:
    """Writes random formulas, with brackets left out often enough to exercise precedence."""

    def __init__(self, random, vocabulary):
        self.random = random
        self.declarations = vocabulary[0]
        self.truths, self.numbers = (templates.split(";") for templates in vocabulary[1:])
        self.sorts = [sort for sort in OBJECTS if sort in vocabulary[1]]

    def fill(self, template, bound):
        def one(match):
            if match[0] == "D":
                return self.random.choice(DECIMALS)
            if match[0] not in OBJECTS:
                return self.random.choice(["red", "green", "blue"] if match[0] == "C" else "0123")
            _, names, letters = OBJECTS[match[0]]
            return self.random.choice(
                [*names, *letters[:2], *[v for v in bound if v in letters] * 6]
            )

        return re.sub("[A-Z]", one, template)

    def binder(self, bound):
        domain, _, letters = OBJECTS[self.random.choice(self.sorts)]
        letter = self.random.choice(letters)
        return f"{letter} in {domain}", [*bound, letter]

    def number(self, depth, bound):
        pick = self.random.choice
        kind = pick(["leaf", "arithmetic", *["count", "sum"] * bool(self.sorts)])
        if depth <= 0 or kind == "leaf":
            return self.fill(pick(self.numbers + [v for v in bound if v in "stu"]), bound)
        if kind == "arithmetic":
            first, second = self.number(depth - 1, bound), self.number(depth - 1, bound)
            forms = ["{} + {}", "{} - {}", "{} * {}", "-({}) * ({})", "(({} + {}) % 3)"]
            if "D" in self.numbers:  # real ones; no divisor here can be zero
                forms[-1:] = ["abs({} - {})", "min({}, {})", "max({}, {})", "({} + {}) / 4"]
                forms.append("({}) / (abs({}) + 1)")
            return pick(forms).format(first, second)
        binder, inner = self.binder(bound)
        body = (self.formula if kind == "count" else self.number)(depth - 1, inner)
        only = pick(["", "", f" if {self.formula(0, inner)}"])
        return f"{kind}({body} for {binder}{only})"

    def formula(self, depth, bound=()):
        pick = self.random.choice
        kind = pick(["leaf", "not", "compare", *["join"] * 4, *["quantify"] * 3 * bool(self.sorts)])
        if depth <= 0 or kind == "leaf":
            pairs = [
                (v, w) for v in bound for w in bound if (v in "pqr") == (w in "pqr") and v != w
            ]
            if pairs and self.random.random() < 0.3:
                return pick([" = ", " != "]).join(pick(pairs))
            return self.fill(pick(self.truths), bound)
        if kind == "not":
            return f"{pick(['not ', '¬'])}({self.formula(depth - 1, bound)})"
        if kind == "compare":
            first, second = self.number(depth, bound), self.number(depth - 1, bound)
            return f"{first} + 0 {pick(list(COMPARISONS))} {second}"
        if kind == "quantify":
            binder, inner = self.binder(bound)
            return f"({pick(['forall', 'exists'])} {binder}: {self.formula(depth - 1, inner)})"
        text = self.formula(depth - 1, bound)
        for _ in range(pick([1, 1, 2])):
            operand = pick(["({})", "{}"]).format(self.formula(depth - 1, bound))
            text += f" {pick(['and', 'or', 'xor', '->', '<->', '∧', '|', '⇒'])} {operand}"
        return text

    def text(self, weights, most):
        """Declarations and up to `most` rules, each with a weight of a kind in `weights`."""
        text = self.declarations
        for _ in range(self.random.randint(1, most)):
            line = self.formula(self.random.randint(1, 3))
            if self.sorts and self.random.random() < 0.15:
                binder, bound = self.binder([])
                line = f"each {binder}: {self.formula(2, bound)}"
            weight = {"fixed": f" @ {self.random.uniform(-2, 3):.2f}", "hard": " @ hard"}
            text += line + weight.get(self.random.choice(weights), "") + "\n"
        return text


def _texts(vocabularies, weights, most):
    return st.builds(
        lambda random, vocabulary: Writer(random, vocabulary).text(weights, most),
        st.randoms(use_true_random=True),
        st.sampled_from(vocabularies),
    )


def propositional_rules(weights=("fixed",), most=4):
    """Rule texts over 72 worlds. Weights are "fixed", "learned" or "hard" (which may conflict)."""
    return _texts([PROPOSITIONAL], weights, most)


def first_order_rules(weights=("fixed",), most=3):
    """Rule texts over at most 144 worlds, before masks."""
    return _texts(FIRST_ORDER, weights, most)


def rules_with_numbers(weights=("fixed",), most=3):
    return _texts(WITH_NUMBERS, weights, most)


def rule_texts(weights=("fixed",), most=3):
    return _texts([PROPOSITIONAL, *FIRST_ORDER], weights, most)


def formulas(text):
    """Formulas over the declarations of a text from one of the strategies above: for queries."""
    vocabulary = next(v for v in [PROPOSITIONAL, *FIRST_ORDER] if text.startswith(v[0]))
    return st.randoms(use_true_random=True).map(lambda r: Writer(r, vocabulary).formula(2))


def run(grounding, world):
    """The truth of a compiled grounding in one world."""
    state = grounding.diagram.start
    for atom, layer in zip(grounding.atoms, grounding.diagram.layers, strict=True):
        state = layer[state, world[atom]]
    return bool(state)


def violations(program, world):
    """The number of false groundings of each compiled rule in one world."""
    broken = [g.rule for g in program.groundings if not run(g, world)]
    return [broken.count(rule) for rule in range(program.rules)]
