"""No credential reaches a journal, a log or the page, and other text stays as it is."""

import json
import logging
import time
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics import Graph, Location, diagnose_call, format_argument, record_pass, report
from diagnostics.cli.main import main
from diagnostics.credentials import redact, redact_prefix
from tests.support.recorded import CALL, RULE, Run, create_context

SECRET = "made-up-0123456789"
URL = f"https://user:{SECRET}@example.invalid/a"
TEMPLATES = [
    "login --password § --verbose",
    "login --api-key='§' now",
    "Command '['hf', '--token', '§']' returned 1",
    "curl -u § https://example.invalid",
    "HF_TOKEN=§ python a.py",
    '{"password": "§", "user": "me"}',
    r'{"body": "{\"client_secret\":\"§\"}"}',
    "{'headers': {'Authorization': '§'}}",
    'password = "§"\nuser = "me"',
    'private_key = """§"""',
    "db:\n  password: §\n  host: localhost",
    "Authorization: §\nAccept: all",
    "https://§@example.invalid/a.git",
    "postgres://user:§@example.invalid/db",
    "redis://:§@localhost",
    "https://example.invalid/m?sv=1&sig=§&sp=r",
    "https://example.invalid/m?X-Amz-Signature=§",
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_credential_is_replaced(template):
    secret = f"me:{SECRET}" if " -u " in template else SECRET
    text = template.replace("§", secret)
    assert redact(text) == redact(redact(text)) == template.replace("§", "<hidden>")
    assert redact(text, preserve_columns=True) == template.replace("§", "*" * len(secret))


@pytest.mark.parametrize("password", ["a@b", "a/b", "a@b/c", "a#b?c", "it's", "x" * 5000])
def test_unencoded_url_password_is_replaced_completely(password):
    url = f"s3://user:{password}@example.invalid/m"
    assert redact(url) == "s3://user:<hidden>@example.invalid/m"
    assert format_argument(PurePosixPath(url)) == "'s3:/user:<hidden>@example.invalid/m'"


def test_short_password_and_password_with_spaces_are_replaced():
    assert redact("login --password hunter2") == "login --password <hidden>"
    assert redact(r'password = "a \" b c"') == 'password = "<hidden>"'


@pytest.mark.parametrize(
    "text",
    [
        "unexpected token: identifier",
        "Unexpected token: 'function'",
        "token = next(remaining_tokens)",
        "connect(password=password, token=None)",
        "pass_name=constant_folding key=encoder.weight max_tokens=100000000",
        "git+https://example.invalid/a/b.git@main",
        "https://example.invalid:8080/@scope/package",
        "ssh://git@example.invalid/a",
        "signature=(float32,int64)",
        "python -u script_name.py",
        "if token == end_of_file: auth::initialize",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact(text) is text


@given(st.sampled_from(TEMPLATES[:3] + TEMPLATES[4:]), st.integers(0, 150), st.integers(1, 60))
def test_truncation_reveals_no_part_of_a_credential(template, padding_length, max_length):
    text = " " * padding_length + template.replace("§", "Z9" * 40)
    assert "Z" not in redact_prefix(text, max_length)


@pytest.mark.parametrize(
    "unit",
    ["token=", "a://", "://a:", "@", "token", 'token="\\', "--token ", " ", "token: ", "-u "],
)
def test_redaction_takes_linear_time(unit):
    def measure_seconds(repeat_count):
        text = "token: a://b@" + unit * repeat_count
        start = time.thread_time()
        redact(text)
        return time.thread_time() - start

    assert measure_seconds(50_000) < 30 * measure_seconds(5_000) + 0.05


def test_no_recorded_text_contains_a_credential(tmp_path):
    @diagnose_call(CALL)
    def download(*arguments):
        raise OSError("x" * 270 + f" {URL}")

    with create_context(logging.DEBUG, output=tmp_path / "a.sarif") as context:
        with record_pass(f"load {URL}") as outer:
            outer.info("from %s", URL)
            with pytest.raises(OSError, match=SECRET):
                download("--token", SECRET)
        with record_pass("broken", ir=lambda: download()):
            diagnostic = report(RULE, what=URL, location=Location("a.toy", 1, message=URL))
        diagnostic.properties.update(url=URL, config={"password": SECRET})
        diagnostic.with_graph(Graph(URL, URL, URL)).suppress(URL)
        diagnostic.with_related_location(Location("<input>", 1, None, 1, 5, f"use {URL}"))
        with diagnostic.log_section(logging.INFO, URL):
            diagnostic.info(URL, markdown=True)
        [journal] = tmp_path.glob("*.journal")
        journal_text = journal.read_text(encoding="utf-8")
    for text in journal_text, context.to_json(), diagnostic.render():
        assert "example.invalid" in text
        assert "made-" not in text
    assert SECRET in diagnostic.message


def test_source_snippet_is_masked_and_keeps_its_columns(tmp_path):
    (tmp_path / "a.toml").write_text(f'password = "{SECRET}" # é\n', encoding="utf-8")
    with create_context() as context:
        report(RULE, what="x", location=Location(str(tmp_path / "a.toml"), 1, None, 12, 32))
    physical = Run(context).only_result["locations"][0]["physicalLocation"]
    assert physical["region"]["snippet"]["text"] == f'"{"*" * len(SECRET)}"'
    assert SECRET not in context.to_json()


def test_page_redacts_other_tools_properties(tmp_path):
    invocation = {
        "executionSuccessful": True,
        "commandLine": f"scan --password {SECRET}",
        "arguments": ["--token", SECRET, "visible-argument"],
        "environmentVariables": {"GITHUB_TOKEN": SECRET, "PROXY": URL, "HOME": "/visible/home"},
    }
    run = {"tool": {"driver": {"name": "scan"}}, "invocations": [invocation], "results": []}
    log, page = tmp_path / "a.sarif", tmp_path / "a.html"
    log.write_text(json.dumps({"version": "2.1.0", "runs": [run]}), encoding="utf-8")
    assert main(["show", str(log), "-o", str(page)]) == 0
    html = page.read_text(encoding="utf-8")
    assert SECRET not in html
    assert "visible-argument" in html
    assert "/visible/home" in html
