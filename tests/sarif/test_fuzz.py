"""Fuzz tests: a reader either accepts a mutated log or raises `UnreadableError`."""

import contextlib
import copy
import gzip
import io
import json
from random import Random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diagnostics.render.diff import render_diff_json, render_diff_text
from diagnostics.sarif import UnreadableError
from diagnostics.sarif.diffing import compare_runs
from diagnostics.sarif.errors import create_problem
from diagnostics.sarif.github.upload import make_uploadable
from diagnostics.sarif.merging import join_logs
from diagnostics.sarif.om import from_model, to_model
from diagnostics.sarif.reader import read_log, read_runs
from diagnostics.sarif.schema import find_violations, load_schema
from diagnostics.sarif.validation import check_log
from diagnostics.sarif.writer import encode_log
from tests.support.sample_logs import create_indexed_log

VALUES = [
    None,
    True,
    -1,
    0,
    1,
    99,
    2**70,
    1.5,
    "",
    "x",
    "{9}",
    "/",
    "a b",
    "sarif:/runs",
    [],
    {},
    [{}],
]
KEYS = [
    "index",
    "parentIndex",
    "id",
    "uri",
    "uriBaseId",
    "guid",
    "properties",
    "toolComponent",
    "x",
]
ENCODED = json.dumps(create_indexed_log()).encode()


def iter_members(value):
    """Yield `(container, key)` for every value nested in `value`."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_members(value[key])


def mutate_log(data, random):
    """Mutate a few values of `data`, mostly keeping their type so that the reader accepts them."""
    for _ in range(random.randint(1, 5)):
        if not data:  # Every key was deleted.
            break
        owner, key = random.choice(list(iter_members(data)))
        same_type_values = [value for value in VALUES if type(value) is type(owner[key])] or VALUES
        action = random.random()
        if action < 0.3:
            del owner[key]
        elif action < 0.45 and isinstance(owner, dict):
            owner[random.choice(KEYS)] = copy.deepcopy(random.choice(VALUES))
        else:
            owner[key] = copy.deepcopy(random.choice(same_type_values if action < 0.9 else VALUES))
    return data


def assert_readers_handle(data):
    """Validate, convert, diff, merge and encode `data`, and assert the invariants of each."""
    check_log(copy.deepcopy(data), github=True)
    try:
        log = read_log(io.BytesIO(json.dumps(data).encode()))
    except UnreadableError:
        return
    assert from_model(to_model(log)) == {"runs": None} | log
    changes = compare_runs(read_runs(create_indexed_log("b")), read_runs(log))
    assert len(json.loads(render_diff_json(changes))["new"]) == len(changes.new)
    assert all(line.isprintable() for line in render_diff_text(changes))
    assert compare_runs(read_runs(log), read_runs(log)).new == []
    was_valid = not check_log(log).errors
    merged = join_logs([create_indexed_log("b"), log])
    make_uploadable(merged, "/a")
    assert json.loads(b"".join(encode_log(merged))) == merged
    assert not was_valid or check_log(merged, github=True).errors == []


def test_mutate_log_accepts_a_log_whose_keys_are_all_deleted():
    assert {} in [mutate_log({"runs": []}, Random(seed)) for seed in range(20)]


@pytest.mark.parametrize("seed", range(300))
def test_mutated_log_is_rejected_or_handled_by_every_reader(seed):
    assert_readers_handle(mutate_log(create_indexed_log(), Random(seed)))


def test_key_of_another_object_type_may_have_any_value():
    data = create_indexed_log()
    data["runs"][0]["webRequests"][0]["parentIndex"] = []
    assert_readers_handle(data)


@pytest.mark.parametrize("seed", range(100))
def test_schema_violations_match_those_of_jsonschema(seed):
    data = mutate_log(create_indexed_log(), Random(seed))
    expected_errors = jsonschema.Draft4Validator(load_schema()).iter_errors(data)
    actual = [violation for violation in find_violations(data) if violation.keyword != "format"]
    assert {(violation.problem.pointer, violation.keyword) for violation in actual} == {
        (create_problem(error.absolute_path, "").pointer, error.validator)
        for error in expected_errors
    }
    assert not any("violates the schema's" in violation.problem.message for violation in actual)


@settings(max_examples=300)
@given(
    st.sampled_from([ENCODED, gzip.compress(ENCODED), ENCODED.decode().encode("utf-16")]),
    st.integers(0, len(ENCODED)),
    st.integers(0, 40),
    st.binary(max_size=6),
)
def test_corrupted_bytes_are_rejected_or_read(data, start, length, insert):
    with contextlib.suppress(UnreadableError):
        assert isinstance(
            read_log(io.BytesIO(data[:start] + insert + data[start + length :])), dict
        )
