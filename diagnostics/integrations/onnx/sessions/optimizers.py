"""Finds the optimizers of onnxruntime that must be disabled for a session to pass its check."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs

from diagnostics.checking import WorkerCrashedError, minimize
from diagnostics.integrations.onnx.execution import WORKER, save_optimized_model, write_load_log
from diagnostics.integrations.onnx.programs import TIMEOUT_SECONDS, OnnxProgram
from diagnostics.integrations.onnx.snapshots import Snapshot, load_snapshot

# The log names only the transformer that applies these rules. They are in the order of
# `GenerateRewriteRules` in onnxruntime's graph_transformer_utils.cc, under the names that the rules
# give themselves. onnxruntime ignores a name that it does not know.
RULES_BY_TRANSFORMER = {
    "Level1_RuleBasedTransformer": (
        *("EliminateIdentity", "EliminateSlice", "UnsqueezeElimination", "EliminateDropout"),
        *("ExpandElimination", "CastElimination", "CastChainElimination"),
        *("PreShapeNodeElimination", "NoopElimination", "DivMulFusion", "FuseReluClip"),
        *("GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "ConvAddFusion"),
        *("ConvMulFusion", "ConvBNFusion", "Pad_Fusion", "MatMul_BatchNormalization_Fusion"),
        "LabelEncoderFusion",
    ),
    "Level2_RuleBasedTransformer": ("ClipQuantRewrite", "ReluQuantRewrite", "GemmTransposeFusion"),
}
_MAX_WORKAROUNDS = 3
_TRANSFORMER_START = re.compile(r"Applying graph transformer (\S+) on step")
_TRANSFORMER_END = re.compile(r"GraphTransformer (\S+) modified: (\d) with status: (OK)?")


def disable_optimizers(session: OnnxProgram, names: Iterable[str]) -> OnnxProgram:
    return attrs.evolve(session, config=session.config.disable_optimizers(names))


def find_workarounds(
    session: OnnxProgram, is_passing: Callable[[OnnxProgram], bool | None]
) -> list[list[str]]:
    """Return lists of optimizers, without each of which `session` was seen to pass.

    Disabling an optimizer that only prepares the graph for the faulty one helps too. It runs
    earlier, so the list that begins latest is first, and its first name is the root cause.
    """

    def is_fixed_by(names: list[str]) -> bool:
        return bool(is_passing(disable_optimizers(session, names)))

    remaining = candidates = _find_candidate_optimizers(session, is_fixed_by)
    workarounds: list[list[str]] = []
    while remaining and len(workarounds) < _MAX_WORKAROUNDS and is_fixed_by(remaining):
        workarounds.append(minimize(remaining, is_fixed_by))
        remaining = [name for name in remaining if name not in workarounds[-1]]
    return sorted(workarounds, key=lambda names: -candidates.index(names[0]))


def get_optimized_model(session: OnnxProgram) -> Snapshot:
    """Return the graph that the optimizers of `session` produce."""
    with tempfile.TemporaryDirectory(
        prefix="diagnostics-", ignore_cleanup_errors=True
    ) as directory:
        path = str(Path(directory, "optimized.onnx"))
        _call_worker(save_optimized_model, session, path)
        return load_snapshot(path)


def _find_candidate_optimizers(
    session: OnnxProgram, is_fixed_by: Callable[[list[str]], bool]
) -> list[str]:
    """Disable the optimizers that modify the graph, repeatedly, until `is_fixed_by` is true.

    Return their names in order, or `[]` if it never is.
    """
    names: list[str] = []
    while new_names := list(
        dict.fromkeys(_find_modifying_optimizers(disable_optimizers(session, names)))
    ):
        names += new_names
        if is_fixed_by(names):
            return names
    return []


def _find_modifying_optimizers(session: OnnxProgram) -> Iterator[str]:
    """Yield the enabled optimizers that may modify the graph of `session`.

    A rule-based transformer yields its rules, and itself only once all of those are disabled.
    """
    disabled = session.config.disabled_optimizers
    for name in _find_active_transformers(session):
        if name not in disabled:
            rules = [rule for rule in RULES_BY_TRANSFORMER.get(name, ()) if rule not in disabled]
            yield from rules or [name]


def _find_active_transformers(session: OnnxProgram) -> list[str]:
    """Return the graph transformers that modify the graph or fail, in order."""
    with tempfile.TemporaryDirectory(prefix="diagnostics-") as directory:
        (path := Path(directory, "load.log")).touch()
        with contextlib.suppress(WorkerCrashedError):
            _call_worker(write_load_log, session, str(path))
        log = path.read_bytes().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows.
    completions = _TRANSFORMER_END.findall(log)
    names = [name for name, modified, is_ok in completions if modified == "1" or not is_ok]
    # A transformer that throws an exception or crashes logs only its start.
    return names + _TRANSFORMER_START.findall(_TRANSFORMER_END.split(log)[-1])


def _call_worker(function: Callable[..., None], session: OnnxProgram, path: str) -> None:
    """Call `function(weights_file, spec, path)` for `session` in the worker."""
    file = session.snapshot.weights.file
    WORKER.call(function, session.create_spec(), path, timeout=TIMEOUT_SECONDS, file=file)
