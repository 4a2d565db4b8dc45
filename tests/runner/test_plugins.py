"""Integrations from the entry-point group `diagnostics.integrations`."""

import os

import pytest

from tests.support.programs import read_saved_run, run_under_diagnostics, write_script
from tests.support.recorded import assert_mentions

PLUGIN = """
    import contextlib, diagnostics, toycc
    @contextlib.contextmanager
    def record(*, verify, check_outputs):
        def compile(original=toycc.compile):
            with diagnostics.record_pass(f"compile {verify} {check_outputs}"):
                original()
        toycc.compile = compile
        yield
        print("left")
"""


@pytest.fixture(autouse=True)
def _install_plugin(monkeypatch):
    write_script("Name: toy-plugin\nVersion: 1", "site/toy_plugin-1.dist-info/METADATA")
    entries = "[diagnostics.integrations]\ntoycc = toy_plugin:record\n"
    write_script(entries, "site/toy_plugin-1.dist-info/entry_points.txt")
    write_script("def compile(): print('compiled')", "site/toycc.py")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))


@pytest.mark.parametrize(
    "import_statement",
    ["import toycc", "with diagnostics.DiagnosticContext('own', '1'): import toycc"],
)
def test_plugin_is_entered_once_its_module_is_imported(import_statement):
    write_script(PLUGIN, "site/toy_plugin.py")
    write_script(f"import diagnostics\n{import_statement}\ntoycc.compile()")
    assert run_under_diagnostics("--verify", "script.py").stdout == "compiled\nleft\n"
    assert read_saved_run().statuses == {"compile True False": "ok"}


def test_plugin_of_a_module_that_the_program_never_imports_is_not_loaded():
    write_script("print('loaded')", "site/toy_plugin.py")
    assert run_under_diagnostics("-c", "pass").stdout == ""


@pytest.mark.parametrize(
    "plugin",
    [
        "import missing",
        "raise SystemExit(4)",
        "def record(): pass",
        "def record(**_): return 7",
        PLUGIN.replace('print("left")', "1 / 0"),
    ],
)
def test_failing_plugin_only_adds_one_notification(plugin):
    write_script(plugin, "site/toy_plugin.py")
    process = run_under_diagnostics("-c", "import toycc; toycc.compile()")
    assert (process.returncode, process.stdout) == (0, "compiled\n")
    [notification] = read_saved_run().notification_texts
    assert read_saved_run().notification_ids == ["DIAG951"]
    assert_mentions(notification, "toycc", "toy_plugin:record")
