import json
import traceback

import pytest

from diagnostics.core.tracebacks import format_traceback


def parse_invalid_json():
    return [json.loads("{")] + [
        2,
    ] * 2


def raise_wrapped():
    try:
        parse_invalid_json()
    except ValueError as error:
        raise KeyError("outer") from error


def raise_group():
    try:
        raise_wrapped()
    except KeyError as error:
        raise ExceptionGroup("both", [error, TypeError("never raised")])  # noqa: B904


@pytest.mark.parametrize("function", [parse_invalid_json, raise_wrapped, raise_group])
def test_traceback_matches_the_standard_format(function):
    with pytest.raises((ValueError, KeyError, ExceptionGroup)) as caught:
        function()
    assert format_traceback(caught.value) + "\n" == "".join(
        traceback.format_exception(caught.value)
    )
