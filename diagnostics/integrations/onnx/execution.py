"""The functions that run in the worker, on onnxruntime, `onnx.reference` and onnxoptimizer.

The host imports this module only to refer to its functions, so they import the libraries lazily.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from diagnostics.checking import CheckSkippedError, Worker, limit_memory
from diagnostics.integrations.onnx.ort_values import run_with_any_types

# onnxruntime sends telemetry to Microsoft unless this is set before it loads.
WORKER = Worker("onnxruntime", {"ORT_DISABLE_TELEMETRY": "1"})
WEIGHTS_NAME = "weights"

_OUT_OF_MEMORY = ("bad_alloc", "bad allocation", "Failed to allocate", "MemoryError")
_VERBOSE, _FATAL = 0, 4
_STDERR = 2
# Unoptimized sessions share their weights through the page cache.
_MAX_CACHED_SESSIONS = 4


class SessionConfig(NamedTuple):
    """The settings of a session that affect its outputs. The default computes what ONNX defines."""

    level: int = 0
    """The value of `graph_optimization_level`."""
    disabled_optimizers: tuple[str, ...] = ()
    entries: tuple[tuple[str, str], ...] = ()
    """The keys and values for `SessionOptions.add_session_config_entry`."""
    rounds_float16: bool = True
    """Whether to round after each node. onnxruntime computes float16 chains in float32."""

    def disable_optimizers(self, optimizers: Iterable[str]) -> SessionConfig:
        """Return a copy whose `disabled_optimizers` also has `optimizers`."""
        names = tuple(sorted({*self.disabled_optimizers, *optimizers}))
        return self._replace(disabled_optimizers=names)


DEFAULT_SESSION = SessionConfig(level=99, rounds_float16=False)


class SessionSpec(NamedTuple):
    """Everything that determines one session in the worker."""

    model: bytes
    weights_key: Hashable
    config: SessionConfig
    perturbation_seed: int | None = None
    """If not None, the seed with which the last bit of each weight is randomized."""
    perturbed_indexes: frozenset[int] | None = None
    """Restricts the perturbation to the tensors at these positions in `iter_tensors`."""
    is_precise: bool = False
    float32_operators: frozenset[str] = frozenset()
    """The operators whose float64 kernel loads, but fails when it runs."""


class SessionFailure(NamedTuple):
    """The message of onnxruntime's exception, and whether the model had loaded before it."""

    message: str
    has_loaded: bool


class _LoadedSession(NamedTuple):
    session: Any
    weights: mmap.mmap | None
    output_names: Sequence[str]


_SESSIONS: dict[SessionSpec, _LoadedSession] = {}


def run_session(
    weights: IO[bytes], spec: SessionSpec, feed: Mapping[str, Any] | None, max_bytes: int | None
) -> dict[str, Any] | SessionFailure:
    """Return the outputs by name, in order. If `feed` is None, only load the model.

    `weights` is the snapshot's weights file, and `max_bytes` limits the memory of the run.
    """
    try:
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise CheckSkippedError(f"{error} (pip install onnxruntime)") from None
    try:
        session, _, output_names = _get_session(spec, weights)
        if feed is None:
            return {}
        with limit_memory(max_bytes):
            return dict(zip(output_names, run_with_any_types(session, feed), strict=True))
    except Exception as error:  # Its exceptions share no other base class.
        if any(text in repr(error) for text in _OUT_OF_MEMORY):
            _SESSIONS.clear()
            raise CheckSkippedError("onnxruntime needed more memory than a check may use") from None
        is_runtime_error = type(error).__module__.startswith("onnxruntime")
        if not (is_runtime_error or isinstance(error, RuntimeError | ValueError)):
            raise  # An internal error must not count against the model.
        return SessionFailure(str(error), has_loaded=spec in _SESSIONS)


def release_sessions(weights_key: Hashable) -> None:
    """Free the sessions of one weights file, and return their memory to the system."""
    for spec in [spec for spec in _SESSIONS if spec.weights_key == weights_key]:
        del _SESSIONS[spec]
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def write_load_log(weights: IO[bytes], spec: SessionSpec, path: str) -> None:
    """Write onnxruntime's verbose log of a load to `path`, so that it survives a crash."""
    with open(path, "wb") as log:
        stderr = os.dup(_STDERR)
        os.dup2(log.fileno(), _STDERR)
        try:
            with contextlib.suppress(Exception), limit_memory(None):  # A failure is in the log.
                _create_session(
                    spec.model, spec.config, _map_weights(weights), log_severity_level=_VERBOSE
                )
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)


def save_optimized_model(weights: IO[bytes], spec: SessionSpec, path: str) -> None:
    """Write the graph that the optimizers produce to `path`, with its weights beside it."""
    entry = "session.optimized_model_external_initializers_file_name", "optimized.data"
    config = spec.config._replace(entries=(*spec.config.entries, entry))
    with limit_memory(None):
        _create_session(spec.model, config, _map_weights(weights), optimized_model_filepath=path)


def run_reference(model: bytes, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs of `onnx.reference`, which implements the operators in numpy."""
    import onnx.reference

    with limit_memory(None):
        evaluator = onnx.reference.ReferenceEvaluator(onnx.ModelProto.FromString(model))
        return dict(zip(evaluator.output_names, evaluator.run(None, dict(feed)), strict=True))


def run_onnxoptimizer(model: bytes, passes: Sequence[str], fixed_point: bool) -> bytes:
    """Return the serialized result of `onnxoptimizer.optimize`, which is native code."""
    import onnx
    import onnxoptimizer  # type: ignore[import-untyped, unused-ignore]

    optimized = onnxoptimizer.optimize(onnx.ModelProto.FromString(model), list(passes), fixed_point)
    return bytes(optimized.SerializeToString())


def _get_session(spec: SessionSpec, weights: IO[bytes]) -> _LoadedSession:
    """Return the cached session for `spec`. Loading a new one evicts older sessions."""
    if (loaded := _SESSIONS.pop(spec, None)) is None:
        evicted = list(_SESSIONS)[: 1 - _MAX_CACHED_SESSIONS]
        evicted += [key for key in _SESSIONS if key.config.level or key.perturbation_seed]
        for key in evicted:
            _SESSIONS.pop(key, None)
        with limit_memory(None):
            loaded = _load_session(spec, _map_weights(weights))
    _SESSIONS[spec] = loaded
    return loaded


def _load_session(spec: SessionSpec, weights: mmap.mmap | None) -> _LoadedSession:
    """Create the session for `spec`, after its perturbation, promotion or float16 rounding."""
    serialized, output_names = spec.model, None
    if spec.config.rounds_float16 or spec.is_precise or spec.perturbation_seed is not None:
        import onnx

        from diagnostics.integrations.onnx import precision, promotion

        model = onnx.ModelProto.FromString(serialized)
        output_names = [value.name for value in model.graph.output]
        if spec.perturbation_seed is not None:
            precision.perturb_weights(
                model, weights, spec.perturbation_seed, spec.perturbed_indexes
            )
        if spec.is_precise:
            model = promotion.promote_model(model, _probe_kernel, spec.float32_operators)
        elif spec.config.rounds_float16:
            model = precision.add_float16_rounding(model)
        serialized = model.SerializeToString()
    session = _create_session(serialized, spec.config, weights)
    output_names = output_names or [output.name for output in session.get_outputs()]
    return _LoadedSession(session, weights, output_names)


@functools.lru_cache(maxsize=4096)
def _probe_kernel(model: bytes) -> list[str] | None:
    """Return the output types of `model`, or None if onnxruntime cannot load it."""
    try:
        return [output.type for output in _create_session(model, SessionConfig()).get_outputs()]
    except Exception:  # Its exceptions share no other base class.
        return None


def _map_weights(file: IO[bytes]) -> mmap.mmap | None:
    """Return a copy-on-write mapping of `file`, or None if it is empty.

    The mapping is private because a faulty kernel may write into its inputs.
    """
    is_empty = not os.fstat(file.fileno()).st_size
    return None if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _create_session(
    model: bytes, config: SessionConfig, weights: mmap.mmap | None = None, **attributes: object
) -> Any:
    """Return a CPU `InferenceSession`. `attributes` are set on its `SessionOptions`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(config.level)
    options.log_severity_level = _FATAL
    options.enable_cpu_mem_arena = False  # An arena lives as long as any output does.
    for name, value in attributes.items():
        setattr(options, name, value)
    entries = {
        "session.intra_op.allow_spinning": "0",
        "session.use_external_initializer_file_buffers_directly": "1",
        "session.disable_prepacking": "0" if config.level else "1",  # It copies the weights.
    }
    for entry in (entries | dict(config.entries)).items():
        options.add_session_config_entry(*entry)
    if weights is not None:
        files = [WEIGHTS_NAME], [weights], [len(weights)]
        options.add_external_initializers_from_files_in_memory(*files)
    disabled = set(config.disabled_optimizers)
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=0, disabled_optimizers=disabled
    )
