"""The supported versions of the ONNX libraries. This module imports none of them."""

import functools
import importlib.util
import re
import sys
from typing import override

from diagnostics.checking import CheckSettings, CheckSkippedError
from diagnostics.instrumentation import CANNOT_HOOK, Instrumentor, Notification

MIN_VERSIONS = {"onnx_ir": (1, 2), "onnxscript": (0, 7, 2), "onnxruntime": (1, 32)}

_MAX_ONNXRUNTIME_PYTHON = (3, 14)


class VersionedInstrumentor(Instrumentor[CheckSettings]):
    """Patches nothing in an unsupported version of a library, and records one notification."""

    @override
    def _patch_module(self, module: str) -> None:
        package = module.partition(".")[0]
        if package in MIN_VERSIONS and (
            reason := get_version_error(self._library) or get_version_error(package)
        ):
            text = f"Some calls of the ONNX libraries are not recorded: {reason}"
            self._notification = Notification(CANNOT_HOOK, self._library, text)
            self._send_notification()
        else:
            super()._patch_module(module)


@functools.cache
def get_version_error(package: str) -> str | None:
    """Return a clause that says how to upgrade `package`, or None unless it is too old."""
    from importlib import metadata

    try:
        # A module's own `__version__` is not set yet while its submodules are being imported.
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
    min_version = MIN_VERSIONS[package]
    if (*map(int, re.findall(r"\d+", version)), 0) >= min_version:
        return None
    required = ".".join(map(str, min_version))
    return f"{package} {version} is older than {required} (pip install -U {package})"


def require_packages(*packages: str) -> None:
    """Raise `CheckSkippedError` unless `packages`, by default those of a check, are usable."""
    for package in packages or ("onnxruntime", "onnx_ir"):
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            raise CheckSkippedError(_format_missing_package(package))
        if reason := get_version_error(package):
            raise CheckSkippedError(reason)


def _format_missing_package(package: str) -> str:
    if package == "onnxruntime" and sys.version_info[:2] > _MAX_ONNXRUNTIME_PYTHON:
        current_version, supported_version = (
            ".".join(map(str, version[:2]))
            for version in (sys.version_info, _MAX_ONNXRUNTIME_PYTHON)
        )
        return (
            f"onnxruntime has no build for Python {current_version} "
            f"(use Python {supported_version})"
        )
    return f"{package} is not installed (pip install 'sarif-diagnostics[onnxruntime]')"
