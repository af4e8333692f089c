"""What to say about the name and the rule under the cursor."""

import math
from collections.abc import Iterator

from mlnood.display import counted, listing
from mlnood.logic import syntax as s
from mlnood.logic.printing import show_declaration, show_values
from mlnood.logic.vocabulary import Vocabulary
from mlnood.lsp.document import Document
from mlnood.lsp.figures import Figures
from mlnood.lsp.project import Analysis
from mlnood.lsp.symbols import Symbol, values
from mlnood.lsp.words import sentence

_LONGEST = 300  # characters of a declaration
_MOST_RULES = 10  # of a template, whose figures are listed


def describe(analysis: Analysis, figures: Figures, document: Document, cursor: int) -> str:
    paragraphs: list[str] = []
    if use := analysis.use_at(document, cursor):
        for text in _declarations(analysis.reader.vocabulary, use.symbol):
            paragraphs.append(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…")
    if line := _rule_line(analysis, document, cursor):
        paragraphs.append(sentence(line))
        paragraphs.append("\n".join(_weight_and_figures(analysis, figures, document, line)))
    return "\n\n".join(paragraphs)


def _declarations(known: Vocabulary, symbol: Symbol) -> Iterator[str]:
    name = symbol.name
    if symbol.kind == "value":
        if concepts := [other for other in known.names() if name in values(known, other)]:
            yield f"{s.quote(name)} is a value of {listing(concepts)}."
        if domains := [domain for domain, objects in known.positions.items() if name in objects]:
            yield f"{s.quote(name)} is an object of {listing(domains)}."
    elif symbol.kind == "domain" and name in known.domains:
        yield show_declaration(known.domains[name])
    elif symbol.kind == "domain" and name in known.flags:
        yield f"flags {s.quote(name)}: {show_values(known.flags[name].objects)}"
    elif symbol.kind == "name" and (declared := known.declared(name)):
        yield show_declaration(declared)


def _rule_line(analysis: Analysis, document: Document, cursor: int) -> s.RuleLine | None:
    start, end = analysis.rule_span(document, cursor)
    for source, line in analysis.reader.statements if start <= cursor <= end else ():
        if source is document.source and isinstance(line, s.RuleLine) and start <= line.at < end:
            return line
    return None


def _weight_and_figures(
    analysis: Analysis, figures: Figures, document: Document, line: s.RuleLine
) -> Iterator[str]:
    if line.weight == math.inf:
        yield "It is hard: it always holds in the model."
    elif line.weight is not None:
        yield f"Its weight is fixed at {s.show_weight(line.weight, None)}."
    else:
        yield f"Its weight is learned{f' under the prior {line.prior}' if line.prior else ''}."
    rules = [
        rule
        for rule in analysis.reader.rules
        if rule.written and rule.written.source is document.source
        if rule.written.tree.at == line.at
    ]
    if line.each and rules:
        yield f"It stands for {counted(len(rules), 'rule')}."
    elif rules and rules[0].grounding_count > 1:
        yield f"It has {rules[0].grounding_count:,} groundings, one for each choice of objects."
    for rule in rules[:_MOST_RULES]:
        sentences = figures.about(rule, analysis.root.path)
        if line.each and sentences:
            yield f"{rule.label}: {' '.join(sentences)}"
        else:
            yield from sentences
