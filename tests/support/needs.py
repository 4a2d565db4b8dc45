"""External requirements of tests. A missing one skips the test locally and fails it in CI."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def _skip_or_fail(requirement):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {requirement}")
    pytest.skip(f"needs {requirement}", allow_module_level=True)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            # CI runs these tests on Python 3.14.
            pytest.skip("onnxruntime has no build for Python 3.15", allow_module_level=True)
        return _skip_or_fail(f"the module {name}")


def require_program(name):
    return shutil.which(name) or _skip_or_fail(f"the program {name}")


def require_corpus():
    """Return the directory of other tools' logs, which is next to the checkout."""
    directory = ROOT.parent / "shared" / "corpus"
    return directory if directory.is_dir() else _skip_or_fail("the corpus in ../shared")
