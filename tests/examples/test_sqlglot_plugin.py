import ast
import shutil
import subprocess
import sys

import pytest

import diagnostics
from tests.support import needs
from tests.support.programs import read_saved_run, run_under_diagnostics, write_script
from tests.support.recorded import get_pass_path, get_text

PLUGIN = needs.ROOT / "examples" / "sqlglot_plugin"
SCRIPT = """
    from sqlglot import exp
    from sqlglot.optimizer import RULES, optimize

    def loosen_bounds(expression):
        for greater in list(expression.find_all(exp.GT)):
            greater.replace(exp.GTE(this=greater.this, expression=greater.expression))
        return expression

    def reverse_rows(expression):
        return expression.order_by("1 DESC")

    schema = {"orders": {"id": "INT", "total": "INT"}, "users": {"id": "INT", "name": "TEXT"}}
    query = "SELECT name, total FROM (SELECT * FROM orders) o JOIN users u USING (id)"
    rules = [*RULES[:5], %s, *RULES[5:]]
    print(optimize(query + " WHERE total > 2", schema, rules=rules).sql())
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    needs.require_module("sqlglot")
    directory = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(PLUGIN, directory / "source")
    pip_arguments = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
    ]
    subprocess.run([sys.executable, *pip_arguments, directory / "site", source], check=True)
    return directory / "site"


@pytest.fixture(autouse=True)
def _installed(site_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site_directory))


def test_run_of_an_unmodified_script_names_the_buggy_rule():
    write_script(SCRIPT % "loosen_bounds")
    assert run_under_diagnostics("--check-outputs", "script.py").returncode == 1
    [error] = [result for result in read_saved_run().results if result["level"] != "none"]
    assert (error["ruleId"], get_pass_path(error)) == ("DIAG006", "optimize/loosen_bounds")
    assert "'loosen_bounds'" in get_text(error)


def test_reordered_rows_match_and_the_script_output_is_unchanged():
    write_script(SCRIPT % "reverse_rows")
    process = run_under_diagnostics("--check-outputs", "--fail-on", "warning", "script.py")
    expected_output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert (process.returncode, process.stdout) == (0, expected_output)
    assert read_saved_run().bag["checks"]["agreed"] == len(read_saved_run().passes) - 1


def test_plugin_imports_only_public_names():
    tree = ast.parse((PLUGIN / "diagnostics_sqlglot.py").read_bytes())
    library_imports = [
        node
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and "diagnostics" in node.module
    ]
    assert [node.module for node in library_imports] == ["diagnostics"]
    assert {alias.name for alias in library_imports[0].names} <= set(diagnostics.__all__)
