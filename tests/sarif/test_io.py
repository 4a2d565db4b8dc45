import codecs
import gzip
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics.sarif import UnreadableError
from diagnostics.sarif.io import parse_json
from diagnostics.sarif.reader import read_log
from tests.support.sample_logs import create_location, create_log, create_result, create_run

SAMPLE = create_log(create_run(create_result("Caf\u00e9 \U0001f600")))
TEXT = json.dumps(SAMPLE, indent=2, ensure_ascii=False)


def read_in_memory(data, **options):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return read_log(io.BytesIO(data), **options)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
    ids=range(7),
)
def test_log_is_read_with_any_encoding_and_compression(tmp_path, data, compress):
    (tmp_path / "log.txt").write_bytes(compress(data))
    assert read_log(tmp_path / "log.txt") == SAMPLE


def get_error_template(data):
    """Return the message for unreadable `data`, with each number replaced by N."""
    with pytest.raises(UnreadableError) as caught:
        read_in_memory(data)
    return re.sub(r"\d+", "N", str(caught.value))


@pytest.mark.parametrize(
    ("data", "value"),
    [
        (TEXT.encode("utf-16")[:-1], "UTF-16"),
        (gzip.compress(TEXT.encode())[:-9], "gzip"),
        (b"<html>Not found</html>", "'<html>"),
        (b"[INFO] scanning\n" + TEXT.encode(), "'[INFO] scanning'"),
        (b'{"runs": [], "version": "2.1.0",}', "',}'"),
        (b'{"runs": [], "properties": {"x": ' + b"1" * 5000 + b"}}", "5,000"),
        ('{\n"runs": "caf\u00e9"}'.encode("cp1252"), "UTF-8"),
        (b'{"version": "1.0.0", "runs": []}', "'1.0.0'"),
        (b'{"name": "package", "version": "1.0.0"}', '"runs"'),
        (create_log(create_run("oops")), "runs[0].results[0]: "),
        (create_log(create_run(invocations=[{"executionSuccessful": "no"}])), "'no'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_is_one_line_with_the_path_and_the_value(tmp_path, data, value):
    path = tmp_path / "bad.sarif"
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    with pytest.raises(UnreadableError) as caught:
        read_log(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert value in message.removeprefix(str(path))
    assert "\n" not in message


@pytest.mark.parametrize(
    "data",
    [TEXT.encode() + b"\n1 error generated.\n" + TEXT.encode(), b'{"runs": []}, "more": 1}'],
    ids=["second-log", "second-key"],
)
def test_trailing_json_gives_the_same_error_as_two_concatenated_logs(data):
    assert get_error_template(data) == get_error_template(TEXT.encode() * 2)


def test_every_prefix_of_a_log_is_reported_as_truncated():
    data = json.dumps(
        create_log(
            create_run(create_result("caf\u00e9", rank=-1.5), properties={"a": [True, None]})
        )
    ).encode()
    templates = {get_error_template(data[:end]) for end in range(1, len(data))}
    assert templates == {get_error_template(TEXT.encode()[:-20])}


def test_nulls_are_removed_except_in_property_bags():
    minimal_result = {"message": {"text": "x"}, "properties": {"custom": None}}
    data = create_log(create_run(minimal_result | {"ruleId": None, "locations": None})) | {
        "$schema": None
    }
    assert read_in_memory(data) == create_log(create_run(minimal_result))


def test_invalid_log_with_valid_types_is_read_unchanged():
    data = create_log(
        create_run(create_result(at=create_location("a b.py", 0), custom=[1], ruleIndex=9))
    )
    assert read_in_memory(data) == data


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 10**40 + 1, 2**64 - 1])
def test_large_integer_is_read_exactly(number):
    assert read_in_memory(create_log(properties={"n": [number]}))["properties"]["n"] == [number]


def test_lone_surrogate_becomes_the_replacement_character():
    assert read_in_memory(create_log(create_run(create_result("\ud83d \U0001f600")))) == create_log(
        create_run(create_result("\ufffd \U0001f600"))
    )


@given(
    st.integers(120, 135), st.text('[]{}"\\a'), st.lists(st.booleans(), min_size=135, max_size=135)
)
def test_depth_limit_is_exact_and_ignores_brackets_in_strings(depth, text, kinds):
    value = text
    for is_list in kinds[:depth]:
        value = [text, value] if is_list else {text: value}
    data = json.dumps(value)
    if depth <= 128:
        assert parse_json(data) == (value, "")
    else:
        with pytest.raises(UnreadableError, match="128"):
            parse_json(data)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_size_limit_is_exact_and_applies_to_decompressed_data(compress):
    data = TEXT.encode() + b" " * 1000
    assert read_in_memory(compress(data), max_size=len(data)) == SAMPLE
    with pytest.raises(UnreadableError, match="exceeds the size limit"):
        read_in_memory(compress(data), max_size=len(data) - 1)
