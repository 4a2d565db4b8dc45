"""`diagnostics rules`: check a catalogue, and print its rules or a log's as Markdown."""

import argparse
import difflib
import io
import os
import sys
from collections import defaultdict

import attrs

from diagnostics.cli.errors import CHECK_FAILED, SUCCESS, CommandError, print_to_stderr
from diagnostics.cli.file_arguments import expand_arguments, find_logs, to_local_path
from diagnostics.cli.inputs import add_max_size_argument, get_display_name, get_source
from diagnostics.integrations import rules as integration_rules
from diagnostics.render.catalogue import render_catalogue, render_rule
from diagnostics.rules import builtin
from diagnostics.rules.catalogue import CATALOGUE_SUFFIXES, CatalogueError, read_catalogues
from diagnostics.rules.collection import map_attribute_names
from diagnostics.rules.rule import Rule, build_descriptor
from diagnostics.sarif.errors import UnreadableError, quote
from diagnostics.sarif.io import LOG_SUFFIXES, Source, prefix_errors, read_source
from diagnostics.sarif.merging import deduplicate
from diagnostics.sarif.reader import RunReader, read_document, read_log, read_runs
from diagnostics.sarif.types import Json

_BUILTIN = "builtin"
_MAX_DISPLAYED_PROBLEMS = 20
_DESCRIPTOR_KEYS = ("rules", "notifications")
_BUILTIN_INTRODUCTION = """\
The library and its integrations report these rules. `rule_levels` accepts their ids and names, as
it does for your own rules. DIAG901 and above are notifications: they describe the recording itself,
and their level cannot be changed. `diagnostics rules builtin` prints this page."""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "catalogue",
        metavar="CATALOGUE",
        help="a TOML, YAML or JSON catalogue or a SARIF log, a directory or glob of them,"
        f" - for standard input, or {_BUILTIN} for the built-in rules",
    )
    parser.add_argument(
        "rule", nargs="?", metavar="RULE", help="print only the rule with this id or name"
    )
    add_max_size_argument(parser)


def run(args: argparse.Namespace) -> int:
    is_builtin = args.catalogue == _BUILTIN
    try:
        rules = (
            _get_builtin_descriptors()
            if is_builtin
            else _read_descriptors(args.catalogue, args.max_size)
        )
    except CatalogueError as error:
        for problem in error.problems[:_MAX_DISPLAYED_PROBLEMS]:
            print_to_stderr(problem)
        if omitted_count := len(error.problems[_MAX_DISPLAYED_PROBLEMS:]):
            print_to_stderr(f"{args.catalogue}: and {omitted_count:,} more")
        return CHECK_FAILED
    if args.rule is not None:
        page = "\n".join(map(render_rule, _find_rules(rules, args.rule, args.catalogue)))
    else:
        title_and_introduction = (
            ("Built-in rules", _BUILTIN_INTRODUCTION) if is_builtin else ("Rules", "")
        )
        page = render_catalogue(rules, *title_and_introduction)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Markdown is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(page)
    return SUCCESS


def _get_builtin_descriptors() -> list[Json]:
    # These are slow to import.
    from diagnostics.integrations.onnx import rules as onnx_rules
    from diagnostics.integrations.torch.compiling import rules as compile_rules

    modules = builtin, integration_rules, onnx_rules, compile_rules
    values = (value for module in modules for value in vars(module).values())
    rules = {value for value in values if isinstance(value, Rule)}
    return [_create_descriptor(rule) for rule in sorted(rules, key=lambda rule: rule.id)]


def _read_descriptors(argument: str, max_size: int) -> list[Json]:
    """Return the rule descriptors of the catalogues and logs that `argument` refers to."""
    name = to_local_path(argument)
    logs: list[Json] = []
    catalogues: list[Source] = []
    if os.path.isdir(name) and _is_catalogue_directory(name):
        catalogues.append(name)
    else:
        for stream in (_read_into_buffer(path, max_size) for path in expand_arguments([argument])):
            if _is_log(stream, max_size):
                logs.append(read_log(stream, max_size))
            else:
                catalogues.append(stream)
    rules = read_catalogues(catalogues, max_size)
    try:
        map_attribute_names(argument, rules)  # The same check as in `RuleCollection.load`.
    except ValueError as error:
        raise CatalogueError([str(error)]) from None
    for rule in rules:
        try:
            attrs.evolve(rule)  # A catalogue can have a template that `Rule` rejects.
        except ValueError as error:
            print_to_stderr(f"{argument}: warning: {error}")
    runs = (run for log in logs for run in read_runs(log))
    return [
        *map(_create_descriptor, rules),
        *deduplicate([rule for run in runs for rule in _get_run_descriptors(run)]),
    ]


def _is_catalogue_directory(directory: str) -> bool:
    """Return whether `directory` is read as catalogues: it has a catalogue, or has no logs."""
    names = (name.lower() for name in os.listdir(directory))
    has_catalogue = any(
        name.removesuffix(".gz").endswith(CATALOGUE_SUFFIXES) and not name.endswith(LOG_SUFFIXES)
        for name in names
    )
    return has_catalogue or not find_logs(directory)


def _read_into_buffer(name: str, max_size: int) -> io.BytesIO:
    """Read `name` into memory: it is parsed twice to detect its kind, and a pipe cannot seek."""
    with prefix_errors(source := get_source(name)):
        stream = io.BytesIO(read_source(source, max_size))
    stream.name = get_display_name(name)
    return stream


def _is_log(stream: io.BytesIO, max_size: int) -> bool:
    try:
        return (
            stream.name.lower().endswith(LOG_SUFFIXES)
            or "runs" in read_document(stream, max_size).log
        )
    except UnreadableError:
        return False
    finally:
        stream.seek(0)


def _get_run_descriptors(run: RunReader) -> list[Json]:
    """Return the descriptors of `run`, and a placeholder for each rule id that has none."""
    components = run.descriptors.components
    rules = [
        rule
        for component in components
        for key in _DESCRIPTOR_KEYS
        for rule in component.get(key, ())
    ]
    placeholders = {
        rule_id: {
            "id": rule_id,
            "shortDescription": {"text": "The log does not describe this rule."},
            "defaultConfiguration": {"level": run.get_level(result)},
        }
        for result in run.results
        if not run.get_rule(result) and (rule_id := run.get_rule_id(result))
    }
    return [*rules, *placeholders.values()]


def _find_rules(rules: list[Json], query: str, source: str) -> list[Json]:
    """Return the descriptors in `rules` whose id or name is `query`, or raise `CommandError`.

    There can be several if the tools of a log share an id. `source` is for the error message.
    """
    by_key: defaultdict[str, list[Json]] = defaultdict(list)
    for rule in rules:
        for key in {rule.get("id", ""), rule.get("name", ""), *rule.get("deprecatedIds", ())} - {
            ""
        }:
            by_key[key].append(rule)
    by_normalized_key = {_normalize_key(key): matches for key, matches in by_key.items()}
    name = query
    while name:  # SARIF 3.27.5: "CA5350/md5" is a subrule of "CA5350".
        by_id = [rule for rule in rules if rule.get("id") == name]
        if matches := by_id or by_key.get(name) or by_normalized_key.get(_normalize_key(name)):
            return matches
        name = name.rpartition("/")[0]
    close_matches = difflib.get_close_matches(query, by_key, n=1)
    hint = f"did you mean {close_matches[0]}?" if close_matches else "omit RULE to list all rules"
    raise CommandError(f"{source}: no rule has the id or name {quote(query)} ({hint})")


def _normalize_key(key: str) -> str:
    return key.casefold().replace("_", "-")


def _create_descriptor(rule: Rule) -> Json:
    """Return the descriptor of `rule`, with the named fields that `report` accepts.

    SARIF's own message strings have numbered placeholders, which are less useful to a reader.
    """
    template = {"default": {"text": rule.message_default_template}}
    return build_descriptor(rule) | {"messageStrings": template}
