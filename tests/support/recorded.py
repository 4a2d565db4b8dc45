"""Helpers that create contexts, and read their logs independently of the library's readers."""

import functools
import json
import logging
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jsonschema
from markdown_it import MarkdownIt

from diagnostics import DiagnosticContext, DiagnosticOptions, Observer, Rule
from tests.support.needs import ROOT

RULE = Rule("T001", "finding", "Found {what}.")
CALL = Rule("T002", "call", "A call.")


def create_context(verbosity=logging.INFO, *, output=None, observers=(), **options):
    options = DiagnosticOptions(verbosity, **options)
    return DiagnosticContext("tool", "1.0", options, output=output, observers=observers)


@functools.cache
def get_validator(name):
    schema = json.loads((ROOT / "schemas" / name).read_bytes())
    return jsonschema.validators.validator_for(schema)(schema)


def _reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


class Run:
    """One run of a context or a log file, validated with jsonschema if `check` is true."""

    def __init__(self, source, index=0, check=True):
        is_context = isinstance(source, DiagnosticContext)
        text = source.to_json() if is_context else Path(source).read_text(encoding="utf-8")
        self.log = json.loads(text, parse_constant=_reject_constant)
        self.run = self.log["runs"][index]
        self.results = self.run["results"]
        self.bag = self.run["properties"]["diagnostics"]
        self.passes = self.bag["passes"]
        self.invocation = self.run["invocations"][0]
        if check:
            get_validator("sarif-2.1.0.json").validate(self.log)
            get_validator("run-properties.schema.json").validate(self.bag)

    @property
    def texts(self):
        return [get_text(result) for result in self.results]

    @property
    def levels(self):
        return [result["level"] for result in self.results]

    @property
    def statuses(self):
        return {entry["name"]: entry["status"] for entry in self.passes}

    @property
    def notification_texts(self):
        return [get_text(item) for item in self.invocation.get("toolExecutionNotifications", [])]

    @property
    def rule_ids(self):
        return [result["ruleId"] for result in self.results]

    @property
    def notification_ids(self):
        """The notifications' rule ids, with None for a notification that has no rule."""
        notifications = self.invocation.get("toolExecutionNotifications", [])
        return [notification.get("descriptor", {}).get("id") for notification in notifications]

    @property
    def only_result(self):
        [result] = self.results
        return result


def get_text(result, form="text"):
    """Return the message of `result` in `form`, with its arguments substituted (SARIF 3.11.5)."""
    message = result["message"]
    template = message.get(form, message["text"]).replace("]\u2060(", "](")
    assert not re.search(r"[{}]", re.sub(r"\{\d\}", "", template))
    return re.sub(r"\{(\d)\}", lambda match: message["arguments"][int(match[1])], template)


def assert_mentions(text, *values):
    """Assert that `text` has each of the data `values`, whatever prose is around them."""
    assert [value for value in values if value not in text] == [], text


def assert_result(result, rule_id, pass_path, *values):
    """Assert the rule and pass of `result`, and that its message has each of `values`."""
    assert (result["ruleId"], get_pass_path(result)) == (rule_id, pass_path)
    assert_mentions(get_text(result), *values)


def get_markdown(result):
    return get_text(result, "markdown")


def parse_blocks(markdown):
    """Return `(tag, text)` for each block of `markdown`, asserting that it has no inline markup."""
    blocks, tag = [], None
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "fence":
            blocks.append(("code", token.content.removesuffix("\n")))
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}, markdown
            blocks.append((tag, "".join(child.content for child in token.children)))
        else:
            assert token.type.startswith(("paragraph", "heading")), markdown
            tag = token.tag
    return blocks


def get_region(result):
    return result["locations"][0]["physicalLocation"].get("region")


def get_artifact(result):
    return result["locations"][0]["physicalLocation"]["artifactLocation"]


def get_pass_path(result):
    logical_locations = result.get("locations", [{}])[0].get("logicalLocations", [])
    return next(
        (
            location["fullyQualifiedName"]
            for location in logical_locations
            if location["kind"] == "pass"
        ),
        None,
    )


class Spy:
    """A function that counts its calls."""

    def __init__(self, value="built"):
        self.value, self.calls = value, 0

    def __call__(self):
        self.calls += 1
        return self.value


class Unprintable:
    def __repr__(self):
        raise ValueError("no repr")


class EventRecorder(Observer):
    """An observer that records each callback and its arguments."""

    def __init__(self):
        self.seen = []

    def pass_started(self, diagnostic):
        self.seen.append(("started", diagnostic.message))

    def pass_ended(self, diagnostic, duration_ns):
        self.seen.append(("ended", diagnostic.message))

    def diagnostic_logged(self, diagnostic):
        self.seen.append(("logged", diagnostic.message, *diagnostic.additional_messages))

    def line_logged(self, diagnostic, level, text):
        self.seen.append(("line", level, text))

    def stat_added(self, name, value):
        self.seen.append(("stat", name, value))

    def api_used(self, name):
        self.seen.append(("api", name))


PRELUDE = """\
import logging, os, signal, sys, threading, time
from diagnostics import *
RULE = Rule("T001", "finding", "Found {what}.")
"""


def run_script(directory, code, timeout=120, **environment):
    """Run `code`, after `PRELUDE`, in a subprocess whose working directory is `directory`."""
    (directory / "script.py").write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
    return subprocess.run(
        [sys.executable, "script.py"],
        cwd=directory,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
