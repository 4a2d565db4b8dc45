import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or onnxruntime reports its use to Microsoft.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clear_environment_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("DIAGNOSTICS_") or name == "COLUMNS":
            monkeypatch.delenv(name)
