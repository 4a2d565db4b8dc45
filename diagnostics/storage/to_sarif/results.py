"""Encoding, deduplication and validation of the results of one run.

Most results differ from an earlier one only in three strings: the text, the Markdown and the
fingerprint. The schema accepts any string for each of them. The first such result is therefore
built, encoded and validated in full, and its JSON is the template for the others.
"""

import json
from collections.abc import Sequence
from json.encoder import encode_basestring

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.interpreters import IS_MAIN_INTERPRETER
from diagnostics.core.notifications import ExceptionGuard, Notify
from diagnostics.core.record import Record
from diagnostics.core.sarif_locations import LocationBuilder
from diagnostics.core.sarif_result import (
    FINGERPRINT_KEY,
    ResultBuilder,
    Site,
    build_basic_result,
    format_texts,
    is_result,
)
from diagnostics.rules.builtin import CALLBACK_FAILED
from diagnostics.rules.rule import Level, Rule
from diagnostics.sarif import messages
from diagnostics.sarif.schema import require_valid_results
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import (
    EncodedItems,
    encode_json,
    encode_json_text,
    escape_nested_surrogates,
    format_json,
)
from diagnostics.storage.to_sarif.timeline import TimelineBuilder

_VALIDATION_BATCH_SIZE = 256
_MAX_TEMPLATES = 4096
_MESSAGE_PREFIX = '"message":'
_FINGERPRINT_PREFIX = f'"{FINGERPRINT_KEY}":"'
_DECODER = json.JSONDecoder()

# The site, the id of the rule, the level, and which optional members the message has.
type _Shape = tuple[Site, int, Level, bool, bool]
# The JSON before the message, between the message and the fingerprint, and after the fingerprint.
type _Template = tuple[str, str, str]


class ResultEncoder:
    """Encodes each result as soon as it is built.

    Bytes take a fraction of the memory of dicts, and serve as the key by which identical results
    are deduplicated.
    """

    def __init__(self, locations: LocationBuilder, notify: Notify, should_validate: bool) -> None:
        self._builder = ResultBuilder(locations, notify)
        self._notify = notify
        self._should_validate = should_validate
        # Keyed by id and name, because two libraries may both have an E001 (SARIF 3.52.5).
        self._rules: dict[tuple[str, str], tuple[int, Rule]] = {}
        # A shape that has occurred only once has its encoded result.
        self._templates: dict[_Shape, _Template | bytes] = {}
        self._unvalidated_results: dict[int, Json] = {}  # By their index in the run.
        self._result_indexes: dict[bytes, int] = {}

    def list_rules(self) -> list[Rule]:
        """Return the rules of the results so far, in the order of their `ruleIndex`."""
        return [rule for _, rule in self._rules.values()]

    def encode_results(
        self, diagnostics: Sequence[Diagnostic], timeline: TimelineBuilder
    ) -> EncodedItems:
        """Return the distinct results of `diagnostics`, and link each one to `timeline`.

        Raise `InvalidSarifError` if a result is invalid.
        """
        result_indexes = self._result_indexes
        occurrence_counts: dict[int, int] = {}
        for diagnostic in diagnostics:
            if not is_result(record := get_record(diagnostic)):
                continue
            if type(diagnostic).sarif is Diagnostic.sarif:
                encoded = self._encode_record(record)
            else:
                encoded = self._encode_result(record.rule, self._build_subclass_result(diagnostic))
            index = result_indexes.setdefault(encoded, result_count := len(result_indexes))
            if index != result_count:
                occurrence_counts[index] = occurrence_counts.get(index, 1) + 1
            timeline.add_result(record, index, index == result_count)
        self._validate_pending_results()
        results = EncodedItems(result_indexes)
        for index, count in occurrence_counts.items():
            results[index] = b'%b,"occurrenceCount":%d}' % (results[index][:-1], count)
        return results

    def _encode_record(self, record: Record) -> bytes:
        """Return the result of `record`, from the template for its shape if there is one."""
        if (site := self._builder.find_basic_site(record)) is None:
            return self._encode_result(record.rule, self._builder.build(record))
        text, markdown, fingerprint = format_texts(record, site, (), site.footer)
        message = messages.build_message(text, markdown)
        has_arguments = "arguments" in message
        rule, level = record.rule, record.level  # Read once: another thread may change them.
        shape = site, id(rule), level, not markdown, has_arguments
        if (template := self._templates.get(shape)) is None:
            result = build_basic_result(rule, level, site, message, fingerprint)
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            self._templates[shape] = encoded = self._encode_result(rule, result)
            return encoded
        if isinstance(template, bytes):
            self._templates[shape] = template = _create_template(template.decode())
        if has_arguments:
            message_json = format_json(message)
        elif markdown:
            message_json = (
                f'{{"text":{encode_basestring(message["text"])},'
                f'"markdown":{encode_basestring(markdown)}}}'
            )
        else:
            message_json = f'{{"text":{encode_basestring(message["text"])}}}'
        prefix, infix, suffix = template
        return encode_json_text(f"{prefix}{message_json}{infix}{fingerprint}{suffix}")

    def _encode_result(self, rule: Rule, result: Json) -> bytes:
        """Add `ruleIndex` to `result`, queue it for validation, and return it encoded."""
        if result.get("ruleId") == rule.id:
            rules = self._rules
            result["ruleIndex"] = rules.setdefault((rule.id, rule.name), (len(rules), rule))[0]
        encoded = encode_json(result)
        if self._should_validate and encoded not in self._result_indexes:
            self._unvalidated_results[len(self._result_indexes)] = match_encoding(result, encoded)
            if len(self._unvalidated_results) >= _VALIDATION_BATCH_SIZE:
                self._validate_pending_results()
        return encoded

    def _validate_pending_results(self) -> None:
        if results := self._unvalidated_results:
            require_valid_results(list(results.values()), list(results))
            results.clear()

    def _build_subclass_result(self, diagnostic: Diagnostic) -> Json:
        """Return the result from an overridden `sarif()`, or the default result if that fails."""
        from diagnostics.sarif.om import from_model

        with ExceptionGuard(self._notify, CALLBACK_FAILED, f"{type(diagnostic).__name__}.sarif"):
            text = json.dumps(from_model(diagnostic.sarif()), allow_nan=False)
            result: Json = escape_nested_surrogates(json.loads(text))
            if IS_MAIN_INTERPRETER:
                require_valid_results([result], [0])
            return result
        return self._builder.build(get_record(diagnostic))


def _create_template(result_json: str) -> _Template:
    """Return the parts of `result_json`, a basic result, around its message and its fingerprint."""
    # The quotes in a JSON string are escaped, so only keys can match.
    message_start = result_json.index(_MESSAGE_PREFIX) + len(_MESSAGE_PREFIX)
    _, message_end = _DECODER.raw_decode(result_json, message_start)
    fingerprint_start = result_json.rindex(_FINGERPRINT_PREFIX) + len(_FINGERPRINT_PREFIX)
    fingerprint_end = result_json.index('"', fingerprint_start)
    return (
        result_json[:message_start],
        result_json[message_end:fingerprint_start],
        result_json[fingerprint_end:],
    )


def match_encoding(value: Json, encoded: bytes) -> Json:
    """Return `value` as `encoded` has it, so that the validator sees the text that is written."""
    escaped: Json = json.loads(encoded) if b"\\\\ud" in encoded else value
    return escaped
