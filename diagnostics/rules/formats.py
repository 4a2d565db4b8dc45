"""TOML, YAML and JSON parsers for catalogues, with limits on depth and alias expansion."""

import re
import tomllib
from collections.abc import Callable
from typing import Any, NoReturn

import yaml

from diagnostics.sarif.errors import UnreadableError, quote
from diagnostics.sarif.io import DEPTH_LIMIT_MESSAGE, MAX_DEPTH, parse_json

# The limit on alias expansion, in characters. Each value counts as its text plus an overhead.
MAX_ALIAS_EXPANSION = 2**24
_VALUE_OVERHEAD = 16

_YAML_TAG = "tag:yaml.org,2002:"
_ALLOWED_TAGS = (None, "!", *(_YAML_TAG + name for name in ("str", "seq", "map", "null")))
_FIRST_STATEMENT = re.compile(r"(?:^|(?<=[\r\n]))[ \t]*+[^#\s][^\r\n]*")
_TOML_STATEMENT = re.compile(r"""\s*+(\[\[?\s*+[\w"']|[\w"'$.-]++\s*+=)""")
# tomllib's memory use is quadratic in a key's depth, so deep keys are rejected before parsing.
_TOML_DEEP_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+)"""
    f"{{{MAX_DEPTH}}}",
    re.MULTILINE,
)


def detect_notation(name: str, text: str) -> str:
    """Return "toml", "yaml" or "json" from the extension of `name`, or else from `text`."""
    extension = name.lower().removesuffix(".gz").rpartition(".")[2]
    if extension in _PARSERS:
        return extension
    first_statement = match[0] if (match := _FIRST_STATEMENT.search(text)) else ""
    if extension != "yml" and _TOML_STATEMENT.match(first_statement):
        return "toml"
    return "json" if extension != "yml" and re.match(r'\s*(\[\s*)?\{\s*"', text) else "yaml"


def parse_documents(text: str, notation: str) -> list[Any]:
    """Return the documents in `text`; only YAML can have several. Errors omit the file name."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        return _PARSERS[notation](text)
    except UnreadableError as error:
        if "\xa0" not in text:  # Invisible, and common in text pasted from a web page.
            raise
        line = text.count("\n", 0, text.index("\xa0")) + 1
        raise UnreadableError(f"{error}; line {line} contains a no-break space (U+00A0)") from None


def _parse_json(text: str) -> list[Any]:
    return [parse_json(text)[0]]


def _parse_toml(text: str) -> list[Any]:
    if _TOML_DEEP_KEY.search(text):
        _raise_depth_error()
    try:
        document = tomllib.loads(text)
    except RecursionError as error:
        # Dask pickles an error's context, and fails on a thousand frames.
        error.__traceback__ = None
        _raise_depth_error()
    except ValueError as error:
        cause = str(error)[:200]
        raise UnreadableError(f"invalid TOML: {cause[0].lower()}{cause[1:]}") from None
    containers: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = (
            container.values() if isinstance(container, dict) else container
            for container in containers
        )
        containers = [
            value for values in children for value in values if isinstance(value, dict | list)
        ]
    if containers:
        _raise_depth_error()
    return [document]


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Loads scalars as strings, because YAML 1.1 parses `010` as 8 and `no` as False."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _require_unique_keys(node)
        return super().construct_document(node)


def _parse_yaml(text: str) -> list[Any]:
    try:
        _check_yaml_limits(text)
        return list(yaml.load_all(text, _TextLoader))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit too.
            _raise_depth_error()
        mark = error.problem_mark or error.context_mark
        position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = "check the indentation, and quote text that starts with a brace or contains ': '"
        raise UnreadableError(f"invalid YAML: {error.problem}{position} ({hint})") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UnreadableError(f"invalid YAML: {str(error).splitlines()[0]}") from None


def _check_yaml_limits(text: str) -> None:
    """Raise `UnreadableError` if `text` has an unsupported tag or alias, or exceeds a limit.

    Uses only the parser's events, so aliases are never expanded.
    """
    # The expanded size and the depth of each anchor's value.
    anchors: dict[str | None, tuple[int, int]] = {}
    stack: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    expanded_size = 0
    for event in yaml.parse(text, _TextLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if (tag := getattr(event, "tag", None)) not in _ALLOWED_TAGS:
            tag = quote(str(tag).replace(_YAML_TAG, "!!"))
            raise UnreadableError(f"line {line}: unsupported YAML tag {tag} (remove it)")
        if isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_DEPTH:
                _raise_depth_error()
            stack.append((event.anchor, _VALUE_OVERHEAD, 1))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = stack.pop()
        elif isinstance(event, yaml.ScalarEvent):
            anchor, size, depth = event.anchor, _VALUE_OVERHEAD + len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                name = quote(f"*{event.anchor}")
                raise UnreadableError(f"line {line}: the alias {name} is undefined or recursive")
            anchor, (size, depth) = None, anchors[event.anchor]
            if (expanded_size := expanded_size + size) > MAX_ALIAS_EXPANSION:
                limit = f"{MAX_ALIAS_EXPANSION // 2**20} MiB"
                raise UnreadableError(f"line {line}: alias expansion exceeds the limit of {limit}")
            if len(stack) - 1 + depth > MAX_DEPTH:
                _raise_depth_error()
        else:
            continue
        anchors[anchor] = size, depth
        parent_anchor, parent_size, parent_depth = stack[-1]
        stack[-1] = parent_anchor, parent_size + size, max(parent_depth, depth + 1)


def _require_unique_keys(node: yaml.Node) -> None:
    """Raise `UnreadableError` if a mapping in `node` has a duplicate key.

    PyYAML uses the last value, so a rule without its `-` would overwrite the previous rule.
    """
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _require_unique_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise UnreadableError(
                        f"line {key.start_mark.line + 1}: duplicate key {quote(key.value)}"
                        " (remove one, or start a new rule with '- ')"
                    )
                seen.add(key.value)
            _require_unique_keys(value)


def _raise_depth_error() -> NoReturn:
    raise UnreadableError(DEPTH_LIMIT_MESSAGE) from None


_PARSERS: dict[str, Callable[[str], list[Any]]] = {
    "toml": _parse_toml,
    "yaml": _parse_yaml,
    "json": _parse_json,
}
