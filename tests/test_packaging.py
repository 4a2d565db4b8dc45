"""The package works from a bare checkout, and declares what it imports."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import packages_distributions

from diagnostics import sarif
from tests.support.needs import ROOT

SAVE_LOG_SCRIPT = """
import diagnostics
with diagnostics.DiagnosticContext("tool", "1", output="log.sarif"), diagnostics.record_pass("p"):
    print(diagnostics.__file__)
"""


def test_a_checkout_that_is_not_installed_saves_a_log(tmp_path):
    # Without `site`, the dependencies are found but an editable install's hooks are not run.
    path = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, "-S", "-c", SAVE_LOG_SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(ROOT))
    assert sarif.validate(tmp_path / "log.sarif") == []


def test_top_level_imports_outside_integrations_are_declared_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"[\w-]+", name)[0] for name in project["dependencies"]}
    imported = set()
    for path in (ROOT / "diagnostics").rglob("*.py"):
        if "integrations" not in path.parts:
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    distributions = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"diagnostics"}:
        assert {name.lower().replace("_", "-") for name in distributions[module]} & declared, module
