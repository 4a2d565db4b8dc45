"""AOTInductor packages. One compile takes many seconds, so all tests share a package's bytes."""

import io
import shutil
import subprocess
import sys

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support.exporting import find_line, get_line, get_stage_rows, torch
from tests.support.recorded import Run, create_context

pytestmark = pytest.mark.filterwarnings("ignore")

POSITIVE = torch.linspace(1, 2, 16)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.full((16,), 2.0))

    def forward(self, x):
        return x.abs() * self.scale


def replace_abs(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
        node.target = torch.ops.aten.relu.default


@pytest.fixture(scope="module")
def package_path(tmp_path_factory):
    """A package that is wrong for negative inputs."""
    path = str(tmp_path_factory.mktemp("package") / "model.pt2")
    with torch._inductor.config.patch(post_grad_custom_post_pass=replace_abs):
        exported = torch.export.export(Model(), (POSITIVE,))
        return torch._inductor.aoti_compile_and_package(exported, package_path=path)


@pytest.fixture
def compile_package(package_path, tmp_path, monkeypatch):
    """Return a function that compiles a model, whose result is always the shared package."""

    def copy_package(*args, package_path=None, source=package_path, **options):
        return shutil.copyfile(source, package_path)

    monkeypatch.setattr("torch._inductor._aoti_compile_and_package_inner", copy_package)

    def compile_model(model):
        exported, path = torch.export.export(model, (POSITIVE,)), str(tmp_path / "built.pt2")
        torch._inductor.aoti_compile_and_package(exported, package_path=path)
        return shutil.move(path, tmp_path / "deployed.pt2")

    return compile_model


@pytest.mark.parametrize("is_buffer", [False, True])
def test_fault_on_a_later_call_is_attributed_to_the_package(is_buffer, compile_package, tmp_path):
    log_path = tmp_path / "log.sarif"
    with create_context(output=log_path, reproducers=True), record_torch(check_outputs=True):
        path = compile_package(Model())
        with io.BytesIO(path.read_bytes()) as buffer:
            package = torch._inductor.aoti_load_package(buffer if is_buffer else path)
        package(POSITIVE), package(-POSITIVE), package(-POSITIVE)
    result = Run(log_path).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG121", "AOTInductor")
    assert get_line(result) == find_line(compile_package, "aoti_compile_and_package")
    script = tmp_path / result["properties"]["reproducer"] / "reproduce.py"
    completed = subprocess.run([sys.executable, script], capture_output=True, check=False)
    assert b"AssertionError" in completed.stderr


def test_correct_calls_cover_the_export_and_the_package(compile_package):
    with create_context() as context, record_torch(check_outputs=True):
        package = torch._inductor.aoti_load_package(compile_package(Model()))
        for _ in range(3):
            package(POSITIVE)
    run = Run(context)
    row = get_stage_rows(run)["aoti_compile_and_package", "the module"]
    assert (run.texts, row["checked"], row["total"]) == ([], 2, 3)


def test_module_trained_after_the_compile_is_not_used_as_the_reference(compile_package):
    with create_context() as context, record_torch(check_outputs=True):
        package = torch._inductor.aoti_load_package(compile_package(model := Model()))
        model.scale.data += 1
        package(POSITIVE)
    assert set(Run(context).rule_ids) == {"DIAG007", "DIAG009"}


def test_package_with_replaced_weights_is_not_checked(compile_package):
    with create_context() as context, record_torch(check_outputs=True):
        package = torch._inductor.aoti_load_package(compile_package(Model()))
        package.load_constants({"scale": torch.ones(16)}, check_full_update=True)
        package(POSITIVE)
    assert set(Run(context).rule_ids) == {"DIAG007", "DIAG009"}


def test_package_from_another_run_is_not_checked(package_path):
    with create_context() as context, record_torch(check_outputs=True):
        package = torch._inductor.aoti_load_package(package_path)
        package(POSITIVE), package(POSITIVE)
    run = Run(context)
    assert run.rule_ids == ["DIAG007", "DIAG009"]
    assert run.results[0]["properties"]["passes"] == ["AOTInductor package"]
