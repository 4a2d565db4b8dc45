"""Conversion of a diagnostic to a SARIF result, whose Markdown has all that VS Code must show."""

import functools
import re
from _blake2 import blake2b  # The same as `hashlib.blake2b`, without loading OpenSSL.
from collections.abc import Sequence
from typing import TYPE_CHECKING

from diagnostics.core.formatting import (
    CallSummary,
    Heading,
    Markdown,
    UnifiedDiff,
    redact_log_message,
)
from diagnostics.core.locations import EMPTY_LOCATION, FrozenLocation, find_frozen_location
from diagnostics.core.notifications import Notify
from diagnostics.core.record import Record
from diagnostics.core.sarif_locations import LocationBuilder, build_pass_location, deduplicate
from diagnostics.core.text import to_text
from diagnostics.credentials import redact
from diagnostics.rules.rule import SARIF_NAMES, Level, Rule
from diagnostics.sarif import markdown, messages
from diagnostics.sarif.types import Json

if TYPE_CHECKING:
    from diagnostics.core.passes import Pass

_NONE = Level.NONE
FINGERPRINT_KEY = "diagnostics/v1"
_EMPTY_HASH = blake2b(digest_size=8)  # Copying it is faster than creating another.
_ADDRESS = r" at 0x[0-9a-fA-F]+"
_STATUS_PHRASES = {"ok": "ran", "failed": "failed", "interrupted": "did not finish"}


def is_result(record: Record) -> bool:
    """Return whether `record` is a SARIF result. A pass with no content is only in the timeline."""
    if record.level is not _NONE or record.associated_pass is None or record.graphs:
        return True
    return any(type(message) is not CallSummary for message in record.log_messages)


class Site:
    """What the results at one location in one pass share."""

    __slots__ = ("fingerprint_suffix", "footer", "location")

    def __init__(self, location: Json, footer: str, fingerprint_suffix: str) -> None:
        self.location = location
        self.footer = footer  # The last paragraph of their Markdown, or "".
        self.fingerprint_suffix = fingerprint_suffix


class ResultBuilder:
    """Builds the SARIF results of one save."""

    def __init__(self, locations: LocationBuilder, notify: Notify) -> None:
        self._locations = locations
        self._notify = notify
        self._get_name_and_path = functools.lru_cache(1024)(_redact_name_and_path)
        self._get_site = functools.lru_cache(4096)(self._build_site)

    def find_basic_site(self, record: Record) -> Site | None:
        """Return the site of `record` if its result is basic, and otherwise None.

        A basic result depends only on its rule, its level, its site and `format_texts`.
        """
        pass_ = record.get_innermost_pass()
        if (
            record.related_locations
            or record.help
            or record.reproducer
            or record.suppression is not None
            or record.has_attachments()
            or (pass_ is not None and pass_ is record.associated_pass and pass_.ir is not None)
        ):
            return None
        if not record.locations:
            location = record.origin or EMPTY_LOCATION
        elif len(record.locations) == 1:
            location = self._get_locations(record)[0]
        else:
            return None
        return self._get_site(location, pass_ and self._get_name_and_path(pass_))

    def build(self, record: Record) -> Json:
        """Return the SARIF result for `record`."""
        pass_ = record.get_innermost_pass()
        pass_name_and_path = pass_ and self._get_name_and_path(pass_)
        locations = (
            self._get_locations(record) if record.locations else [record.origin or EMPTY_LOCATION]
        )
        site = self._get_site(locations[0], pass_name_and_path)
        footer = site.footer

        blocks: list[str] = []
        if record.graphs:
            from diagnostics.core.sarif_attachments import format_graphs

            blocks += format_graphs(record.graphs)
        ir_location = None
        if (
            pass_ is not None
            and pass_ is record.associated_pass
            and pass_.ir is not None
            and pass_name_and_path
        ):
            ir_location = self._locations.build_snapshot_location(
                pass_.ir, "The IR as the pass left it."
            )
            is_main_location = pass_.ir.is_main_location and not record.get_explicit_locations()
            if ir_location and not is_main_location and record.level is not _NONE:
                # VS Code shows no related locations, but Go to File accepts this name.
                name = markdown.format_name_and_line(ir_location["physicalLocation"])
                footer = markdown.format_pass_and_node(
                    pass_name_and_path[1], locations[0].redact_credentials().logical_name, name
                )
        if help_texts := record.help and record.format_help():
            blocks += map(markdown.format_help, help_texts)
        if reproducer := record.reproducer:
            reproducer = self._locations.reproducers.get(reproducer, reproducer)
            blocks.append(markdown.format_reproducer(reproducer))
        if record.related_locations:
            related = deduplicate(map(self._locations.get_location, record.related_locations))
            blocks += filter(None, [markdown.format_related_locations(related)])
        text, full_markdown, fingerprint = format_texts(record, site, blocks, footer)
        message = messages.build_message(text, full_markdown)
        result = _build_leading_members(record.rule, record.level, site, message)
        if len(locations) > 1:
            result["locations"] = deduplicate(
                [site.location, *map(self._locations.get_location, locations[1:])]
            )
        if ir_location and pass_name_and_path:
            _add_ir_location(result, ir_location, pass_name_and_path, is_main_location)
        if record.related_locations and related:
            result["relatedLocations"] = deduplicate(
                [*related, *result.get("relatedLocations", ())]
            )
        if (justification := record.suppression) is not None:
            justification_member = {"justification": redact(justification)} if justification else {}
            result["suppressions"] = [{"kind": "inSource", **justification_member}]
        result["partialFingerprints"] = {FINGERPRINT_KEY: fingerprint}
        if record.has_attachments():
            from diagnostics.core.sarif_attachments import AttachmentBuilder

            result |= AttachmentBuilder(self._locations, self._notify).build_attachments(record)
        if help_texts:
            result["properties"] = {**result.get("properties", {}), markdown.HELP_KEY: help_texts}
        if reproducer:
            result["properties"] = {**result.get("properties", {}), "reproducer": reproducer}
        return result

    def _build_site(
        self, location: FrozenLocation, pass_name_and_path: tuple[str, str] | None
    ) -> Site:
        built = self._locations.build_location(location, pass_name_and_path)
        path = pass_name_and_path[1] if pass_name_and_path else None
        node = location.logical_name and redact(location.logical_name)
        footer = markdown.format_pass_and_node(path, node) if path or node else ""
        # Use the line's text and not its number, so that moving code does not change the
        # fingerprint.
        file = source = ""
        if physical := built.get("physicalLocation"):
            file = physical["artifactLocation"]["uri"]
            region = physical.get("contextRegion") or physical.get("region", {})
            source = region.get("snippet", {}).get("text", "").strip()
        return Site(built, footer, f"{path}\0{file}\0{source}\0{node}")

    def _get_locations(self, record: Record) -> list[FrozenLocation]:
        """Return the distinct locations. The first has a file if possible, as GitHub requires."""
        resolved = (find_frozen_location(value, self._notify) for value in record.locations or ())
        locations = list(
            dict.fromkeys(
                location for location in resolved if location and location != EMPTY_LOCATION
            )
        )
        if not locations:
            return [record.origin or EMPTY_LOCATION]
        if locations[0].uri is None and (origin := record.origin) is not None:
            first = locations[0]
            locations[0] = origin._replace(message=first.message, logical_name=first.logical_name)
        return locations


def build_basic_result(
    rule: Rule, level: Level, site: Site, message: Json, fingerprint: str
) -> Json:
    """Return what `ResultBuilder.build` would, given the `site` from `find_basic_site`."""
    result = _build_leading_members(rule, level, site, message)
    result["partialFingerprints"] = {FINGERPRINT_KEY: fingerprint}
    return result


def _build_leading_members(rule: Rule, level: Level, site: Site, message: Json) -> Json:
    result: Json = {"ruleId": rule.id, "level": SARIF_NAMES[level]}
    if level is _NONE:  # SARIF 3.27.10: only a kind other than "fail" has no level.
        result["kind"] = "informational"
    result["message"] = message
    if site.location:
        result["locations"] = [site.location]
    return result


def format_texts(
    record: Record, site: Site, extra_blocks: Sequence[str], footer: str
) -> tuple[str, str, str]:
    """Return the text, the Markdown and the fingerprint of the result for `record` at `site`.

    The Markdown has the message, the log messages, `extra_blocks` and `footer`. It is "" if it
    would only repeat the text.
    """
    text = redact(get_message(record)).strip()
    blocks = [""]  # The first block is formatted only if there are others.
    if "\n" in text or "\r" in text:
        text, _, remaining = text.replace("\r\n", "\n").replace("\r", "\n").partition("\n")
        text = text.rstrip()
        blocks.append(markdown.format_code_block(remaining.strip("\n")))
    for message in record.log_messages:
        blocks.append(format_message_markdown(message))
    blocks += extra_blocks
    if footer:
        blocks.append(footer)
    if len(blocks) > 1:
        blocks[0] = markdown.format_block(text)

    stable_text = re.sub(_ADDRESS, "", text) if " at 0x" in text else text
    key = f"{record.rule.id}\0{stable_text}\0{site.fingerprint_suffix}"
    fingerprint = _EMPTY_HASH.copy()
    fingerprint.update(key.encode("utf-8", "surrogatepass"))
    return text, "\n\n".join(blocks), fingerprint.hexdigest()


def _add_ir_location(
    result: Json, ir_location: Json, pass_name_and_path: tuple[str, str], is_main_location: bool
) -> None:
    """Add `ir_location` to `result`, as its main location or as a related one."""
    if not is_main_location:
        result["relatedLocations"] = [ir_location]
        return
    callers = result.get("locations", [])
    result["locations"] = [
        {**ir_location, "logicalLocations": [build_pass_location(*pass_name_and_path)]}
    ]
    if callers:
        # A call has columns, and the function or class that `location=` names has none.
        is_call = "startColumn" in callers[0].get("physicalLocation", {}).get("region", {})
        label = messages.build_label(f"The pass {'was run from' if is_call else 'is'} here.")
        result["relatedLocations"] = [{**callers[0], "message": label}]


def _redact_name_and_path(pass_: Pass) -> tuple[str, str]:
    return redact(pass_.name), redact(pass_.path)


def get_message(record: Record) -> str:
    """Return the unredacted message of the result for `record`, which is never empty."""
    message, pass_ = record.message, record.associated_pass
    if pass_ is not None and message == pass_.name:
        changed = pass_.status == "ok" and pass_.ir is not None and pass_.ir.changed
        return (
            f"Pass '{pass_.name}' {'changed the IR' if changed else _STATUS_PHRASES[pass_.status]}."
        )
    text = message if type(message) is str else "" if message is None else to_text(message)
    if text and not text.isspace():
        return text
    return record.rule.message_default_template.strip() or record.rule.id


def format_message_markdown(message: object) -> str:
    """Return the redacted Markdown for the log `message`, according to its type."""
    if type(message) is str:
        return markdown.format_block(redact(message))
    message = redact_log_message(message)
    if isinstance(message, Heading):
        heading_marker, _, title = message.partition(" ")
        return markdown.format_heading(len(heading_marker), title)
    if isinstance(message, UnifiedDiff):
        return markdown.format_code_block(message, "diff")
    return message if isinstance(message, Markdown) else markdown.format_block(message)
