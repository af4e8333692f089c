"""Mistakes and findings with the ranges that they are about, and the fixes that they suggest."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from lsprotocol.types import Diagnostic, DiagnosticSeverity, DiagnosticTag

from mlnood.logic import quote
from mlnood.logic.lint import Finding
from mlnood.logic.source import Mistake
from mlnood.lsp.document import Document
from mlnood.lsp.project import Analysis

_SUGGESTION = re.compile(r"did you mean '?(.+?)'?\?$")
_NEEDS_QUOTES = re.compile(r'needs (?:double )?quotes[^"]*: "(.+)"$')
_CITED = re.compile(r"'(.+?)' ")
_RANGE = re.compile(r"\S+? *\.\. *\S*?[0-9]+")
_ABOUT_A_NAME = re.compile(r"unknown |'.+' is not (a value|an object|one of)")
_ABOUT_A_KEYWORD = re.compile(r"'.+' is not (a keyword|an operator)|an operator is|after '@'|'for'")
_ABOUT_A_RULE = ("the rule '", "this makes more rules")
_SEVERITIES = {
    "conflict": DiagnosticSeverity.Error,
    "example": DiagnosticSeverity.Error,
    "subsumed": DiagnosticSeverity.Information,
}


class Fix(NamedTuple):
    start: int
    end: int
    text: str


class Problem(NamedTuple):
    diagnostic: Diagnostic
    fix: Fix | None = None


def problems(analysis: Analysis, document: Document, visible: Collection[Path]) -> list[Problem]:
    """Those of a document. An error in a file that is not `visible` shows at its `include`."""
    found = []
    for home, problem in _all_problems(analysis):
        diagnostic = problem.diagnostic
        if home is document:
            found.append(problem)
        elif diagnostic.severity == DiagnosticSeverity.Error and home.path not in visible:
            message = f"{home.path}:{diagnostic.range.start.line + 1}: {diagnostic.message}"
            for at in _includes_leading_to(analysis, document, home.path):
                found.append(Problem(_error(document, *document.word_span(at), message)))
    for diagnostic, _ in found:
        diagnostic.message = diagnostic.message.replace(f"{document.path.parent}{os.sep}", "")
    return found


def _all_problems(analysis: Analysis) -> Iterator[tuple[Document, Problem]]:
    for mistake in analysis.mistakes:
        home = analysis.document_of(mistake.source)
        start, end = _span(analysis, home, mistake)
        fix = _fix(home, start, end, mistake.message)
        yield home, Problem(_error(home, start, end, mistake.message), fix)
    if analysis.findings:
        rules = {rule.where: rule.written for rule in analysis.reader.rules if rule.written}
        declarations = analysis.reader.vocabulary.declarations
        names = {source.where(line.name.at): (source, line.name) for source, line in declarations}
        examples = {each.source.where(each.line.at): each for each in analysis.reader.examples}
        for finding in analysis.findings:
            if finding.kind == "unused":
                source, name = names[finding.where]
                home = analysis.document_of(source)
                span = home.word_span(name.at)
            elif finding.kind == "example":
                example = examples[finding.where]
                home = analysis.document_of(example.source)
                span = analysis.rule_span(home, example.line.at)
            else:
                source, tree = rules[finding.where]
                home = analysis.document_of(source)
                span = analysis.rule_span(home, tree.at)
            yield home, Problem(_warning(home, *span, finding))


def _includes_leading_to(analysis: Analysis, document: Document, target: Path) -> list[int]:
    includes = analysis.reader.includes
    leading = {target}
    for source, _, path in reversed(includes):  # a file's own includes come after its inclusion
        if path.resolve() in leading:
            leading.add(Path(source.name))
    own = [(line, path) for source, line, path in includes if source is document.source]
    return [line.at for line, path in own if path.resolve() in leading]


def _error(document: Document, start: int, end: int, message: str) -> Diagnostic:
    severity = DiagnosticSeverity.Error
    return Diagnostic(document.range(start, end), message, severity=severity, source="mlnood")


def _warning(document: Document, start: int, end: int, finding: Finding) -> Diagnostic:
    diagnostic = _error(document, start, end, finding.message)
    diagnostic.severity = _SEVERITIES.get(finding.kind, DiagnosticSeverity.Warning)
    diagnostic.code = finding.kind
    if finding.kind == "unused":
        diagnostic.tags = [DiagnosticTag.Unnecessary]
    return diagnostic


def _span(analysis: Analysis, document: Document, mistake: Mistake) -> tuple[int, int]:
    """A mistake knows where it starts. It covers what its message cites, or else one word."""
    at, message = mistake.at, mistake.message
    if not mistake.source.text:  # it is about the whole file
        return 0, 0
    if "range is empty" in message and (span := _RANGE.match(document.text, at)):
        return span.span()
    if message.startswith(_ABOUT_A_RULE):
        return analysis.rule_span(document, at)
    start, end = document.word_span(at)
    if cited := _NEEDS_QUOTES.search(message) or _CITED.match(message):
        cited_end = at + len(cited[1])
        if document.text[at:cited_end].casefold() == cited[1].casefold():
            return at, max(end, cited_end)
    return start, end


def _fix(document: Document, start: int, end: int, message: str) -> Fix | None:
    if _NEEDS_QUOTES.search(message):
        return Fix(start, end, f'"{document.text[start:end]}"')
    suggestion = _SUGGESTION.search(message)
    if suggestion is None:
        return None
    meant = suggestion[1]
    if _ABOUT_A_KEYWORD.match(message) or _RANGE.fullmatch(document.text, start, end):
        return Fix(start, end, meant)
    if _ABOUT_A_NAME.match(message):
        word = document.word_at(start)
        cites_word = word and word.name and f"'{word.name}'" in message  # not a template's value
        return Fix(start, end, quote(meant)) if cites_word else None
    before = [word for word in document.words_on_line(start) if word.end <= start]
    after = [word for word in document.words_on_line(start) if word.start >= end]
    if meant == "->":  # for `a > b`
        arrows = [word for word in after[:1] + before[-1:] if word.kind in ("GT", "GE")]
        return Fix(arrows[0].start, arrows[0].end, meant) if arrows else None
    if "takes no argument" in message and before[1:] and after and after[0].kind == "RPAR":
        return Fix(before[-2].start, after[0].end, meant)  # for `color(red)`
    return None
