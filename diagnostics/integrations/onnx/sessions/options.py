"""Reads the model and the settings of a session that the host creates."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.onnx import _compat
from diagnostics.integrations.onnx.execution import DEFAULT_SESSION, SessionConfig
from diagnostics.integrations.onnx.versions import require_packages

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.snapshots import Snapshot

DISABLE_ENTRY = "optimization.disable_specified_optimizers"
DISABLE_SEPARATOR = ";"
# The entries with which the user asks for approximate kernels.
APPROXIMATION_ENTRIES = (
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.enable_gelu_approximation",
)

_DIRECTORY_ENTRY = "session.model_external_initializers_file_folder_path"
# The entries that affect the outputs. onnxruntime cannot list the entries of a session.
_ENTRIES = (
    *APPROXIMATION_ENTRIES,
    "optimization.enable_cast_chain_elimination",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
)


def read_config(session: Any, disabled_optimizers: Iterable[str] | None) -> SessionConfig:
    """Return the settings of `session`. `disabled_optimizers` replaces `DISABLE_ENTRY`."""
    options, names = session.get_session_options(), list(disabled_optimizers or ())
    if options is None:
        return DEFAULT_SESSION.disable_optimizers(names)
    names = names or (_get_entry(options, DISABLE_ENTRY) or "").split(DISABLE_SEPARATOR)
    entries = ((key, _get_entry(options, key)) for key in _ENTRIES)
    return DEFAULT_SESSION.disable_optimizers(filter(None, names))._replace(
        level=int(options.graph_optimization_level),
        entries=tuple((key, value) for key, value in entries if value is not None),
    )


def read_model(session: Any) -> Snapshot:
    """Return a snapshot of the model of `session`, because the host may replace its files.

    Raises `CheckSkippedError` if the model cannot be read.
    """
    require_packages()
    from diagnostics.integrations.onnx.snapshots import load_snapshot

    if (source := _compat.get_model_source(session)) is None:
        raise CheckSkippedError("the session was created from a model package")
    options = session.get_session_options()
    directory = options and _get_entry(options, _DIRECTORY_ENTRY)
    return load_snapshot(source, directory=directory or "")


def get_file_name(session: Any) -> str:
    """Return the base name of the model file of `session`, or "" if it was loaded from bytes."""
    source = _compat.get_model_source(session)
    return os.path.basename(source) if isinstance(source, str) else ""


def _get_entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # `key` is not set.
        return None
