"""Building and reading SARIF message strings, which are templates with placeholders and links."""

import re
import string
from collections.abc import Container, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from diagnostics.sarif.types import Json

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([0-9]{1,9})\}")  # SARIF 3.11.5
# SARIF 3.11.6 makes `f[0](y)` a link, and VS Code does so even if it is escaped or an argument. The
# writer inserts an invisible word joiner between the brackets, and the reader removes it.
ESCAPED_LINK_SEPARATOR = "]\u2060("

SARIF_LINK = re.compile(r"(?:\A|(?<=\]\())sarif:/[^\s)]*")
"""A URI that points into the log (SARIF 3.10.3), as an entire string or as a link's target."""

# SARIF 3.11.6: in a link's text, a backslash escapes a bracket or a backslash.
_LINK = re.compile(
    r"(?<!\\)\[(?P<text>(?:[^\\\[\]]|\\.)*+)\]\((?P<target>[0-9]{1,9}|sarif:/[^\s)]*)\)"
)
CALL_SUFFIX = re.compile(r"(?<=[A-Za-z0-9_])\[\w*\]\([0-9]+\)")
"""The end of `handlers[4](0)`, which has the syntax of a link. No tool starts a link mid-word."""
_ESCAPE = re.compile(r"\\([\[\]\\])")
_ESCAPED_PAIR = re.compile(r"\\\[([^\\]*)\\\]")
# SARIF 3.11.5 forbids a lone brace, but VS Code displays `{{` doubled. An argument satisfies both.
_BRACES = {ord("{"): "{0}", ord("}"): "{1}"}
_BRACE_OR_PAIR = re.compile(r"\{\{?|\}\}?")
# In characters. Many placeholders for one long argument could exhaust memory.
_MAX_SUBSTITUTED_LENGTH = 2**26


def resolve_message_strings(message: Json, descriptor: Json, component: Json) -> Json:
    """Return the object with the `text` and `markdown` of `message`, or `{}` (SARIF 3.11.7)."""
    if "text" in message or "id" not in message:
        return message
    for strings in (descriptor.get("messageStrings"), component.get("globalMessageStrings")):
        if strings and message["id"] in strings:
            return dict(strings[message["id"]], **message)
    return {}


def fill_placeholders(template: str, arguments: list[str]) -> str:
    """Substitute `arguments` into `template`. A placeholder with no argument is unchanged.

    >>> fill_placeholders("{0} is {{odd}}, {1} too", ["x"])
    'x is {odd}, {1} too'
    """
    template = template.replace(ESCAPED_LINK_SEPARATOR, "](")
    if "{" not in template and "}" not in template:
        return template
    return _substitute_arguments(template, arguments, brace_length=1)


def inline_arguments(message: Json) -> None:
    """Substitute the `arguments` of `message` into its strings in place, keeping braces escaped."""
    arguments = [build_label(argument)["text"] for argument in message.pop("arguments")]
    for form in message.keys() & {"text", "markdown"}:
        message[form] = _substitute_arguments(message[form], arguments, brace_length=2)


def _substitute_arguments(template: str, arguments: list[str], brace_length: int) -> str:
    """Replace the placeholders in `template`, and write `{{` as `brace_length` braces."""
    if template.count("{") * max(map(len, arguments), default=0) > _MAX_SUBSTITUTED_LENGTH:
        return template

    def replace_placeholder(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][:brace_length]
        return arguments[int(match[1])] if int(match[1]) < len(arguments) else match[0]

    return PLACEHOLDER.sub(replace_placeholder, template)


def strip_links(template: str, location_ids: Container[int]) -> str:
    """Replace each internal link in `template` with its text.

    A call expression is not a link, and neither is a numeric target missing from `location_ids`.

    >>> strip_links("[f](1) calls handlers[4](1) and [g](0)", {1})
    'f calls handlers[4](1) and [g](0)'
    """

    def replace_link(link: re.Match[str]) -> str:
        is_link = not link["target"].isdigit() or int(link["target"]) in location_ids
        if not is_link or CALL_SUFFIX.match(template, link.start()):
            return link[0]
        return _ESCAPE.sub(r"\1", link["text"])

    return _LINK.sub(replace_link, template)


def unescape_brackets(text: str, *, always: bool) -> str:
    """Remove the backslashes that some tools put before brackets outside links.

    Unless `always` is true, `text` is unchanged if it has other backslashes, which suggest a
    regular expression or a path.
    """
    if always:
        return re.sub(r"\\([\[\]])", r"\1", text)
    unescaped = _ESCAPED_PAIR.sub(r"[\1]", text)
    return text if "\\" in unescaped else unescaped


def find_linked_location_ids(template: str, form: str) -> list[int]:
    """Return the location ids that `template` links to. `form` is "text" or "markdown"."""
    targets = [link["target"] for link in _LINK.finditer(template)]
    if targets and form == "markdown":
        targets = _find_markdown_targets(template)
    return [int(target) for target in dict.fromkeys(targets) if re.fullmatch("[0-9]{1,9}", target)]


def find_sarif_links(text: str, key: str) -> list[str]:
    """Return the `sarif:` URIs in `text`, the value of "uri", "text" or "markdown" (`key`)."""
    links = [match[0] for match in SARIF_LINK.finditer(text) if key == "uri" or match.start()]
    if links and key == "markdown":
        targets = set(map(unquote, _find_markdown_targets(text)))
        return [link for link in links if unquote(link) in targets]
    return links


def _find_markdown_targets(markdown: str) -> list[str]:
    """Return the target of each link in `markdown`. Code spans and code blocks have no links."""
    from markdown_it import MarkdownIt  # Slow to import, and seldom needed.

    tokens = (token for block in MarkdownIt().parse(markdown) for token in block.children or ())
    return [str(token.attrs["href"]) for token in tokens if token.type == "link_open"]


def build_message(text: str, markdown: str = "") -> Json:
    """Return a result's `message`, which viewers display as exactly `text` and `markdown`."""
    if "](" in text:
        text = text.replace("](", ESCAPED_LINK_SEPARATOR)
    strings: Json = {"text": text, "markdown": markdown} if markdown else {"text": text}
    if "{" in text or "}" in text or "{" in markdown or "}" in markdown:
        strings = {key: value.translate(_BRACES) for key, value in strings.items()}
        strings["arguments"] = ["{", "}"]
    return strings


def build_label(text: str) -> Json:
    """Return the `message` object of a location, stack or fix.

    Braces are doubled: VS Code does not substitute arguments there, and `{{` is clearer than `{0}`.
    """
    return {
        "text": text.replace("](", ESCAPED_LINK_SEPARATOR).replace("{", "{{").replace("}", "}}")
    }


def build_description(text: str, markdown: str | None = None) -> Json:
    """Return a rule's description object. It cannot have arguments, so its braces are doubled."""
    forms = {"text": text, "markdown": markdown}
    return {
        key: _BRACE_OR_PAIR.sub(lambda braces: braces[0][0] * 2, value)
        for key, value in forms.items()
        if value is not None
    }


def convert_template(python_template: str) -> Json:
    """Convert a `str.format` template to a SARIF message string with numbered placeholders."""
    try:
        pieces = list(string.Formatter().parse(python_template))
    except ValueError:
        return build_description(python_template)
    fields = [field for _, field, *_ in pieces if field]
    indexes: dict[object, int] = {field: int(field) for field in fields if field.isdecimal()}
    text = ""
    for position, (literal, field, *_) in enumerate(pieces):
        text += literal.replace("{", "{{").replace("}", "}}")
        if field is not None:
            next_index = max(indexes.values(), default=-1) + 1
            text += f"{{{indexes.setdefault(field or position, next_index)}}}"
    return {"text": text}


def resolve_link(log: Json, link: str) -> list[Any] | None:
    """Return the values on the path from `log` to the target of `link`, or None if it has none."""
    chain: list[Any] = [log]
    for token in unquote(link).split("/")[1:]:
        value, key = chain[-1], token.replace("~1", "/").replace("~0", "~")
        if isinstance(value, dict) and key in value:
            chain.append(value[key])
        elif isinstance(value, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(value):
            chain.append(value[int(key)])
        else:
            return None
    return chain


def iter_sarif_link_owners(objects: Mapping[str, list[Json]]) -> Iterator[tuple[Json, str]]:
    """Yield `(owner, key)` for each string `owner[key]` in `objects` that has a `sarif:` URI."""
    for kind, key in (("artifactLocation", "uri"), ("message", "text"), ("message", "markdown")):
        for owner in objects[kind]:
            if "sarif:" in owner.get(key, "") and SARIF_LINK.search(owner[key]):
                yield owner, key
