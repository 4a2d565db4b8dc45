"""A front end for a toy language, which prints its errors through a DiagnosticContext.

python examples/toy_compiler.py examples/area.toy -o area.sarif
python examples/toy_compiler.py examples/area.toy -Werror

A line is `let NAME = SUM` or `print SUM`. A sum adds numbers, "text" and names.
"""

import argparse
import difflib
import re
import sys
from pathlib import Path
from typing import NamedTuple

from diagnostics import (
    DiagnosticContext,
    DiagnosticOptions,
    Fix,
    Level,
    Location,
    Rule,
    RuleCollection,
    record_pass,
    report,
)


class Rules(RuleCollection):
    syntax = Rule("TOY001", "syntax", "Expected {expected}.", level=Level.ERROR)
    unknown_name = Rule("TOY002", "unknown-name", "Cannot find '{name}'.", level=Level.ERROR)
    mixed_types = Rule("TOY003", "mixed-types", "Cannot add {right} to {left}.", level=Level.ERROR)
    unused_name = Rule("TOY004", "unused-name", "'{name}' is never used.")


TOKEN = re.compile(
    r'(?P<number>\d+)|(?P<text>"[^"\n]*")|(?P<let>let\b)|(?P<print>print\b)|(?P<name>\w+)'
    r"|(?P<end>(?:#.*)?(?:\n|\Z))|\S"
)
ALLOW_UNUSED = re.compile(r"# allow unused-name: (.+)")
TERM_KINDS = ("number", "text", "name")


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


class Statement(NamedTuple):
    target: Token | None
    terms: list[Token]
    plus_tokens: list[Token]
    comment: str


class Source(NamedTuple):
    path: str
    text: str

    def get_span(self, first, label=None, *, last=None):
        """Return the location from token `first` to token `last`, from their character offsets."""
        end = (last or first).end
        return Location.from_offsets(self.path, first.start, end, label, source=self.text)


def parse_source(source):
    """Yield each syntactically valid statement in `source`."""
    tokens = []
    for match in TOKEN.finditer(source.text):
        tokens.append(Token(match.lastgroup or match[0], match[0], *match.span()))
        if match.lastgroup == "end":
            if len(tokens) > 1 and (statement := parse_line(source, tokens)):
                yield statement
            tokens = []


def parse_line(source, tokens):
    """Return the statement that `tokens` form, or report a syntax error and return None."""
    is_let = tokens[0].kind == "let"
    prefix = [("let",), ("name",), ("=",)] if is_let else [("let", "print")]
    for token, expected_kinds in zip(
        tokens, prefix + [TERM_KINDS, ("+", "end")] * len(tokens), strict=False
    ):
        if token.kind not in expected_kinds:
            report(
                Rules.syntax, expected=" or ".join(expected_kinds), location=source.get_span(token)
            )
            return None
    sum_tokens = tokens[len(prefix) : -1]
    return Statement(
        tokens[1] if is_let else None, sum_tokens[::2], sum_tokens[1::2], tokens[-1].text
    )


def check_statements(source, statements):
    """Report undefined names, type mismatches and unused names."""
    types, unused = {}, {}
    for statement in statements:
        type_name = infer_sum_type(source, statement, types)
        for term in statement.terms:
            unused.pop(term.text, None)
        if statement.target:
            types[statement.target.text], unused[statement.target.text] = type_name, statement
    for name, statement in unused.items():
        warning = report(Rules.unused_name, name=name, location=source.get_span(statement.target))
        if pragma := ALLOW_UNUSED.match(statement.comment):
            warning.suppress(pragma[1])


def infer_sum_type(source, statement, types):
    """Return the type of the sum in `statement`, or None after an error, to avoid cascades."""
    terms = statement.terms
    left, *remaining_types = term_types = [infer_term_type(source, term, types) for term in terms]
    if None in term_types:
        return None
    for index, right in enumerate(remaining_types):
        if right != left:
            plus = source.get_span(statement.plus_tokens[index])
            error = report(Rules.mixed_types, left=left, right=right, location=plus)
            error.with_related_location(source.get_span(terms[0], left, last=terms[index]))
            error.with_related_location(source.get_span(terms[index + 1], right))
            return None
    return left


def infer_term_type(source, term, types):
    """Return the type of `term`, or None if it is an undefined name or has no valid type."""
    if term.kind != "name":
        return term.kind
    if term.text not in types:
        error = report(
            Rules.unknown_name, name=term.text, location=source.get_span(term, "not defined")
        )
        for suggestion in difflib.get_close_matches(term.text, types, n=1):
            error.with_fix(Fix(f"Did you mean '{suggestion}'?", source.get_span(term), suggestion))
    return types.get(term.text)


def run_passes(source, context):
    with record_pass("parse"):
        statements = list(parse_source(source))
    if not context.error_count:
        with record_pass("check"):
            check_statements(source, statements)


def main():
    parser = argparse.ArgumentParser(description="Check a program in the toy language.")
    parser.add_argument("file")
    parser.add_argument("-W", dest="flags", action="append", default=[], help="GCC-style flag")
    parser.add_argument("-o", dest="output", help="also write a SARIF log to this path")
    args = parser.parse_args()
    try:
        options = DiagnosticOptions.from_flags(args.flags, Rules())
        source = Source(args.file, Path(args.file).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    with DiagnosticContext("toy", "1.0.0", options, output=args.output) as context:
        run_passes(source, context)
    context.show()
    return 1 if context.error_count else 0


if __name__ == "__main__":
    sys.exit(main())
