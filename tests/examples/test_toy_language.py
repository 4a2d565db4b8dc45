"""Each file in toy/ declares its expected diagnostics in comments, as in clang and MLIR."""

import runpy
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext
from diagnostics.testing import assert_expected
from tests.support import needs

TOY = runpy.run_path(str(needs.ROOT / "examples" / "toy_compiler.py"))
SOURCES = Path(__file__).parent / "toy"


def compile_file(path):
    with DiagnosticContext("toy", "1.0.0") as context:
        TOY["run_passes"](TOY["Source"](str(path), path.read_text(encoding="utf-8")), context)


@pytest.mark.parametrize("name", ["names.toy", "syntax.toy", "types.toy"])
def test_diagnostics_match_the_expected_comments(name):
    with assert_expected(SOURCES / name):
        compile_file(SOURCES / name)


def test_a_diagnostic_on_another_line_is_both_missing_and_unexpected(tmp_path):
    path = tmp_path / "a.toy"
    path.write_text("# expected-error {{Cannot find}}\nprint a\n")
    expected_pattern = r"a\.toy:1: error.*\n\S.*\n  .*a\.toy:2: error"
    with pytest.raises(AssertionError, match=expected_pattern), assert_expected(path):
        compile_file(path)
