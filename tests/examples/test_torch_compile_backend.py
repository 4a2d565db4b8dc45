import subprocess
import sys

from tests.support import needs
from tests.support.recorded import Run, get_region

needs.require_module("torch")


def test_backend_reports_at_the_users_expression(tmp_path):
    example = needs.ROOT / "examples/torch_compile_backend.py"
    subprocess.run([sys.executable, example], cwd=tmp_path, check=True)
    result = Run(tmp_path / "compile.sarif").only_result
    assert get_region(result)["snippet"]["text"] == "torch.erfinv(scaled)"
