"""Reading and validation of catalogues, the files that define rules."""

import difflib
import os
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, override

from diagnostics.rules.formats import detect_notation, parse_documents
from diagnostics.rules.rule import Level, Rule, create_stored_rule
from diagnostics.sarif.errors import UnreadableError, quote
from diagnostics.sarif.io import (
    MAX_SIZE,
    Source,
    decode_text,
    get_source_name,
    prefix_errors,
    read_source,
)
from diagnostics.sarif.uris import to_absolute_uri

CATALOGUE_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_SYNTAX_HINTS = {
    "toml": "start each rule with [[rules]]",
    "yaml": "start each rule with '- id: EX001'",
    "json": 'write each rule as {"id": "EX001", "message": "…"}',
}


class CatalogueError(ValueError):
    """A catalogue has invalid rules. Each message in `problems` names the file and the rule."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    @override
    def __str__(self) -> str:
        remaining_count = len(self.problems) - 1
        return self.problems[0] + (f" (and {remaining_count:,} more)" if remaining_count else "")


def read_catalogues(sources: Iterable[Source], max_size: int = MAX_SIZE) -> list[Rule]:
    """Return the rules in `sources`: files, binary streams or directories.

    Ids and names must be unique across all sources. Raises `CatalogueError`, `UnreadableError` or
    `OSError`, each of which names the file.
    """
    rules, problems = [], []
    definitions: dict[tuple[str, str], tuple[str, int]] = {}
    for source in (file for argument in sources for file in _expand_directory(argument)):
        file = get_source_name(source)
        notation, entries = _read_entries(source, max_size)
        for ordinal, (key, entry) in enumerate(entries, 1):
            try:
                rules.append(rule := read_entry(entry, key, notation))
                _register_id_and_name(rule, (file, ordinal), definitions)
            except EntryError as error:
                problems.append(f"{file}: rule {_get_entry_label(key, entry) or ordinal} {error}")
    if problems:
        raise CatalogueError(problems)
    return rules


def _expand_directory(source: Source) -> list[Source]:
    """Return the catalogue files in `source` if it is a directory, and otherwise `[source]`."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
        return [source]
    names = [
        name
        for name in sorted(os.listdir(source))
        if name.lower().removesuffix(".gz").endswith(CATALOGUE_SUFFIXES)
        and not name.startswith(".")
    ]
    if not names:
        raise UnreadableError(
            f"{source}: the directory contains no catalogue files ({', '.join(CATALOGUE_SUFFIXES)})"
        )
    return [os.path.join(source, name) for name in names]


def _read_entries(source: Source, max_size: int) -> tuple[str, list[tuple[str | None, Any]]]:
    """Parse `source`, and return its notation and its `(key, entry)` pairs."""
    with prefix_errors(source):
        text = decode_text(read_source(source, max_size))
        notation = detect_notation(get_source_name(source), text)
        documents = parse_documents(text, notation) if text.strip() else []
        entries = [entry for document in documents for entry in _iter_entries(document, notation)]
        if not entries:
            cause = "the file defines no rules" if text.strip() else "the file is empty"
            raise UnreadableError(f"{cause} ({_SYNTAX_HINTS[notation]})")
    return notation, entries


def _iter_entries(document: Any, notation: str) -> Iterator[tuple[str | None, Any]]:
    """Yield `(key, entry)` for each rule in `document`. The key is None for a list item."""
    if not isinstance(document, dict) or not any(map(_is_rules_key, document)):
        yield from _normalise_rule_list(document, notation)
        return
    for key, value in document.items():
        if _is_rules_key(key):
            yield from _normalise_rule_list(value, notation)
        # Custom keys, such as a title or anchors, are ignored unless that would drop a rule.
        elif to_snake_case(key) in ("id", "level", "tags") or _contains_entries(value):
            raise UnreadableError(
                f"the key {quote(key)} is outside any rule list ({_SYNTAX_HINTS[notation]})"
            )


def _is_rules_key(key: object) -> bool:
    return to_snake_case(key) in ("rules", "rule")


def _contains_entries(value: Any) -> bool:
    return any(map(is_entry, value if isinstance(value, list) else [value]))


def _normalise_rule_list(rules: Any, notation: str) -> list[tuple[str | None, Any]]:
    """Return `(key, entry)` pairs for `rules`: one rule, a list of rules or a table of rules."""
    if rules is None:
        return []
    if is_entry(rules):
        return [(None, rules)]
    if isinstance(rules, list):
        return [(None, entry) for entry in rules]
    if not isinstance(rules, dict):
        raise UnreadableError(
            f"expected a list of rules, got {quote(rules)} ({_SYNTAX_HINTS[notation]})"
        )
    entries_by_key = {str(key): entry for key, entry in rules.items() if key != "$schema"}
    if "runs" in entries_by_key and "version" in entries_by_key:
        raise UnreadableError("expected a catalogue, got a SARIF log (use `diagnostics show`)")
    if entries_by_key and not any(map(is_entry, entries_by_key.values())):
        first_key = quote(next(iter(entries_by_key)))
        raise UnreadableError(
            f"{first_key} is not a rule with a message ({_SYNTAX_HINTS[notation]})"
        )
    return list(entries_by_key.items())


def _get_entry_label(key: str | None, entry: Any) -> str | None:
    """Return the quoted id, key or name of a possibly invalid `entry`, or None if it has none."""
    fields = {to_snake_case(name): entry[name] for name in entry} if isinstance(entry, dict) else {}
    for label in fields.get("id"), key, fields.get("name"):
        if isinstance(label, str) and label.strip():
            return f'"{quote(label.strip())[1:-1]}"'
    return None


def _register_id_and_name(
    rule: Rule, origin: tuple[str, int], definitions: dict[tuple[str, str], tuple[str, int]]
) -> None:
    """Store `origin`, a file name and a rule's ordinal, under the id and the name of `rule`.

    Raises `EntryError` if `definitions` already has either.
    """
    for kind, value in ("id", rule.id), ("name", rule.name):
        first_origin = definitions.setdefault((kind, value), origin)
        if first_origin is not origin:
            file_clause = "" if first_origin[0] == origin[0] else f" of {first_origin[0]}"
            raise EntryError(
                f"has a duplicate {kind}: {quote(value)} is already used by rule"
                f" {first_origin[1]}{file_clause}"
            )


# The key paths that are accepted for each field of a rule.
_KEY_PATHS = {
    "id": ("id",),
    "name": ("name",),
    "message": ("message", "template", "message_default_template", "message_strings.default"),
    "level": ("level", "severity", "default_level", "default_configuration.level"),
    "short_description": ("short_description", "summary"),
    "full_description": ("full_description", "description"),
    "markdown": ("full_description_markdown", "full_description.markdown", "description.markdown"),
    "help": ("help",),
    "help_markdown": ("help.markdown",),
    "help_uri": ("help_uri", "help_url", "url"),
    "tags": ("tags", "properties.tags"),
}
_IGNORED_KEYS = ("guid", "deprecated_ids", "deprecated_guids", "deprecated_names", "relationships")
_KEYS = {path.partition(".")[0] for paths in _KEY_PATHS.values() for path in paths}
_KEYS.update(_IGNORED_KEYS)
# Nested tables with a fixed set of keys, so that a typo is reported.
_NESTED_KEYS = {"default_configuration": {"level", "enabled", "rank", "parameters", "properties"}}
_TEXT_KEYS = {"text", "markdown", "properties"}
_FIELD = re.compile(r"(?P<first>\w*)(\.\w+|\[[^\]]+\])*")


class EntryError(ValueError):
    """An entry is invalid. The message follows the entry's label, as in "has no message"."""


def to_snake_case(key: object) -> str:
    """Convert `key` to snake case: `helpUri`, `help-uri` and `Help URI` become `help_uri`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(key).strip()).lower()


def is_entry(value: object) -> bool:
    """Return whether `value` is the table of a single rule, as opposed to a table of rules."""
    keys = {to_snake_case(key) for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"id", "message_strings", *_KEY_PATHS["message"]})


def read_entry(entry: object, key: str | None, notation: str) -> Rule:
    """Convert `entry` to a `Rule`, or raise `EntryError`.

    `key` is the entry's key in a table of rules, if any, and the default for its id and name.
    """
    if not isinstance(entry, dict):
        raise EntryError(f"must be a table with an id and a message, got {quote(entry)}")
    table = _normalise_keys(entry, _KEYS)
    identifier, name = _get_text_field(table, "id"), _get_text_field(table, "name")
    if key is not None:
        identifier, name = identifier or key.strip(), name or key.strip()
    if not identifier:
        raise EntryError(f"has no id (add {_format_assignment('id', 'EX001', notation)})")
    if invisible := next(filter(_is_invisible, identifier + (name or "")), None):
        character_name = unicodedata.name(invisible, "a line break or control character").lower()
        raise EntryError(
            f"has U+{ord(invisible):04X} ({character_name}) in its id or name (remove it)"
        )
    if (message := _get_text_field(table, "message") or _get_single_message(table)) is None:
        raise EntryError(f"has no message (add {_format_assignment('message', '…', notation)})")
    _check_template(message)
    if (help_uri := _get_text_field(table, "help_uri")) and not to_absolute_uri(help_uri):
        raise EntryError(
            f"has an invalid help_uri: expected an absolute URL, got {quote(help_uri)}"
        )
    rule: Rule = create_stored_rule(
        identifier,
        name or identifier,
        message,
        _get_text_field(table, "short_description"),
        _get_text_field(table, "full_description") or _get_text_field(table, "help"),
        _get_text_field(table, "markdown") or _get_text_field(table, "help_markdown"),
        help_uri,
        level=_parse_level(table),
        tags=_parse_tags(table),
    )
    return rule


def _is_invisible(character: str) -> bool:
    """Return whether `character` is a control, format or separator character to reject.

    Joiners and tag characters are allowed, because emoji and some scripts need them. So are
    unassigned code points, which may be new emoji.
    """
    is_allowed = character in " \u200c\u200d" or "\U000e0020" <= character <= "\U000e007f"
    return not is_allowed and unicodedata.category(character) in (
        "Cc",
        "Cf",
        "Cs",
        "Zl",
        "Zp",
        "Zs",
    )


def _format_assignment(key: str, value: str, notation: str) -> str:
    return {"toml": '{} = "{}"', "yaml": '{}: "{}"', "json": '"{}": "{}"'}[notation].format(
        key, value
    )


def _normalise_keys(
    mapping: Mapping[Any, Any], allowed_keys: set[str] | None, prefix: str = ""
) -> dict[str, Any]:
    """Return a copy of `mapping` with its keys in snake case.

    Raises `EntryError` for a duplicate key, or for one that is not in `allowed_keys` unless that is
    None. `prefix` is the key path of `mapping`, for error messages.
    """
    table: dict[str, Any] = {}
    for spelling, value in mapping.items():
        key = to_snake_case(spelling)
        if allowed_keys is not None and key not in allowed_keys:
            hint = _get_unknown_key_hint(key, allowed_keys, prefix)
            if allowed_keys is _TEXT_KEYS and value is None:  # YAML parses `{op}` as a mapping.
                hint = "put text that starts with a brace in quotes"
            raise EntryError(f"has the unknown key {quote(f'{prefix}{spelling}')} ({hint})")
        if key in table:
            raise EntryError(f"has the key {quote(prefix + key)} in two spellings (keep one)")
        table[key] = value
    return table


def _get_unknown_key_hint(key: str, allowed_keys: set[str], prefix: str) -> str:
    if close_matches := difflib.get_close_matches(key[:100], sorted(allowed_keys), n=1, cutoff=0.7):
        return f"did you mean {close_matches[0]}?"
    return (
        f"use {', '.join(sorted(allowed_keys))}" if prefix else "put custom keys under properties"
    )


def _find_field(table: Mapping[str, Any], field: str) -> tuple[str, Any]:
    """Return the key path and the value of `field` in `table`, or `(field, None)` if it is absent.

    Raises `EntryError` if two key paths of `field` have different values.
    """
    matches = []
    for key_path in _KEY_PATHS[field]:
        outer_key, _, inner_key = key_path.partition(".")
        value = table.get(outer_key)
        if inner_key and isinstance(value, dict):
            value = _normalise_keys(value, _NESTED_KEYS.get(outer_key), f"{outer_key}.").get(
                inner_key
            )
        elif inner_key and value is not None and inner_key != "markdown":
            raise EntryError(
                f"has an invalid {outer_key}: expected a table, got {quote(value)} (set {key_path})"
            )
        elif inner_key:
            continue
        if value is not None and value != []:
            matches.append((key_path, value))
    if any(value != matches[0][1] for _, value in matches):
        raise EntryError(f"has both {matches[0][0]} and {matches[-1][0]} (keep one)")
    return matches[0] if matches else (field, None)


def _get_text_field(table: Mapping[str, Any], field: str) -> str | None:
    return _parse_text(*_find_field(table, field))


def _parse_text(key_path: str, value: object) -> str | None:
    """Return `value`, a string or a text object, as a stripped string, or None if it is empty."""
    if isinstance(value, dict):  # SARIF 3.12: an object with text and optional Markdown.
        value = _normalise_keys(value, _TEXT_KEYS, f"{key_path}.").get("text")
    if value is not None and not isinstance(value, str):
        raise EntryError(
            f"has an invalid {key_path}: expected a string, got {quote(value)} (put it in quotes)"
        )
    return (value or "").strip() or None


def _get_single_message(table: Mapping[str, Any]) -> str | None:
    """Return the only item of `message_strings`, or None. Raise `EntryError` if it has several."""
    strings = table.get("message_strings") or {}
    if len(strings) > 1:
        raise EntryError("has several message_strings and no default (name one of them default)")
    return next((_parse_text(f"message_strings.{key}", strings[key]) for key in strings), None)


def _check_template(message: str) -> None:
    """Raise `EntryError` if `message` is an invalid template, before the rule is ever reported."""
    try:
        fields = [parsed for parsed in string.Formatter().parse(message) if parsed[1] is not None]
        argument_names = []
        for _, field, _, conversion in fields:
            if not (match := _FIELD.fullmatch(field or "")):
                raise ValueError(f"{quote(field)} is not a valid field name")
            if conversion not in (None, "r", "s", "a"):
                raise ValueError(f"!{conversion} is not a valid conversion")
            argument_names.append(match["first"])
        if "" in argument_names and any(
            argument_name.isdecimal() for argument_name in argument_names
        ):
            raise ValueError("it mixes {} with numbered fields")
    except ValueError as error:
        raise EntryError(
            f"has an invalid message template: {error}"
            " (write {name} for a field, and {{ or }} for a brace)"
        ) from None


def _parse_level(table: Mapping[str, Any]) -> Level:
    _, value = _find_field(table, "level")
    if value is None:
        return Level.WARNING
    if not isinstance(value, str) or value.strip().upper() not in Level.__members__:
        raise EntryError(
            f"has an invalid level: expected error, warning, note or none, got {quote(value)}"
        )
    return Level[value.strip().upper()]


def _parse_tags(table: Mapping[str, Any]) -> tuple[str, ...]:
    key_path, value = _find_field(table, "tags")
    tags = value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(filter(None, (_parse_text(key_path, tag) for tag in tags))))
