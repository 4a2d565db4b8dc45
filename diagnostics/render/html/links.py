"""Converts the http(s) URLs in a log's text to links. No other text becomes a link."""

import re
from html import escape

from markupsafe import Markup

from diagnostics.render.model.results import Result
from diagnostics.sarif.messages import ESCAPED_LINK_SEPARATOR

_WEB_SCHEME = re.compile(r"https?://", re.IGNORECASE)
# A URL may contain only balanced parentheses. Trailing punctuation is stripped after the match.
_URL_PATTERN = r"""https?://(?:[^\s<>"'`()\[\]\\]++|\([^\s<>"()]*+\))+"""
_BARE_URL = re.compile(rf"(?P<url>{_URL_PATTERN})", re.IGNORECASE)
_EMBEDDED_LINK = re.compile(  # SARIF 3.11.6
    rf"\[(?P<label>[^\[\]\n]++)\]\((?P<target>{_URL_PATTERN})\)", re.IGNORECASE
)
_EMBEDDED_LINK_OR_BARE_URL = re.compile(
    f"{_EMBEDDED_LINK.pattern}|{_BARE_URL.pattern}", re.IGNORECASE
)


def is_web_url(target: str) -> bool:
    return bool(_WEB_SCHEME.match(target))


def has_web_url(text: str) -> bool:
    return "://" in text and bool(_BARE_URL.search(text))


def render_opening_tag(url: str) -> str:
    return f'<a href="{escape(url)}" target="_blank" rel="noopener noreferrer">'


def linkify(text: str, *, embedded: bool = False) -> Markup:
    """Return `text` as HTML, with each URL as a link. With `embedded`, so is `[label](URL)`."""
    if "://" not in text:
        return Markup(escape(text))
    segments: list[str] = []
    position = 0
    for match in (_EMBEDDED_LINK_OR_BARE_URL if embedded else _BARE_URL).finditer(text):
        if match["url"]:
            url = label = match["url"].rstrip(".,;:!?")
            end = match.start() + len(url)
        else:
            url, label, end = match["target"], match["label"], match.end()
        segments += escape(text[position : match.start()]), render_opening_tag(url), escape(label)
        segments.append("</a>")
        position = end
    return Markup("".join(segments) + escape(text[position:]))


def allows_embedded_links(result: Result) -> bool:
    """Return whether `[label](URL)` in the message of `result` is a link.

    It is not if the message has `ESCAPED_LINK_SEPARATOR`, which marks literal text.
    """
    return ESCAPED_LINK_SEPARATOR not in result.raw.get("message", {}).get("text", "")


def format_plain_headline(result: Result) -> str:
    """Return the headline of `result` with each link reduced to its label, for use in a link."""
    headline = result.headline
    may_have_link = "](" in headline and allows_embedded_links(result)
    return _EMBEDDED_LINK.sub(r"\g<label>", headline) if may_have_link else headline
