import collections

import pytest

from diagnostics import Diagnostic, diagnose_call, format_argument
from tests.support.recorded import CALL, RULE, create_context

SECRET = "made-up-0123456789"


def get_call_summary(function, *args, **kwargs):
    with create_context() as context:
        diagnose_call(CALL)(function)(*args, **kwargs)
    return " ".join(context.diagnostics[0].additional_messages)


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "api_key",
        "token",
        "hfToken",
        "AWS_SECRET_ACCESS_KEY",
        "auth",
        "Authorization",
        "openai_key",
        "db_pass",
    ],
)
def test_string_under_a_secret_name_is_redacted(name):
    assert f"{name}=<hidden>" in get_call_summary(lambda **_: None, **{name: SECRET})
    assert format_argument({"headers": {name: SECRET}}) == f"{{'headers': {{'{name}': <hidden>}}}}"


@pytest.mark.parametrize("name", ["tokens", "tokenizer", "key", "author", "pass_name"])
def test_common_compiler_names_are_not_secret(name):
    assert SECRET in get_call_summary(lambda **_: None, **{name: SECRET})


@pytest.mark.parametrize(
    "value",
    [
        [("X-Api-Key", SECRET)],
        {"auth": ("user", SECRET)},
        ["login", "--password", SECRET],
        collections.namedtuple("Login", "user password")("me", SECRET),
        {b"authorization": SECRET},
        f"--password={SECRET}",
        f"https://host/model?revision=main&token={SECRET}&raw=1",
        [f"Authorization: Bearer {SECRET}"],
        f"postgres://user:{SECRET}@host/db",
    ],
)
def test_secret_is_redacted_in_any_container_or_syntax(value):
    assert "<hidden>" in format_argument(value)
    assert SECRET not in format_argument(value)


def test_short_strings_and_numbers_are_preserved_and_a_returned_secret_is_redacted():
    def get_token(token, password, api_key):
        return api_key

    assert get_call_summary(get_token, "IDENT", 7, SECRET).endswith(
        "get_token(token='IDENT', password=7, api_key=<hidden>) Returned <hidden>"
    )


def test_code_flow_state_is_redacted():
    flow_location = Diagnostic(RULE).record_python_call(len, {"token": SECRET, "op": "Relu"})
    assert flow_location.state == {"token": "<hidden>", "op": "Relu"}
