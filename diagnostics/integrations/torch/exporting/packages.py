"""AOTInductor packages, which are identified by their content and checked when they are called."""

import io
import shutil
import weakref
from pathlib import Path
from typing import Any, NamedTuple, override

import torch
from torch.export import ExportedProgram

from diagnostics.checking import (
    CheckSkippedError,
    Evidence,
    Explanation,
    Lineage,
    Program,
    ScriptPart,
    merge_settings,
    report_unchecked,
    skip_on_error,
)
from diagnostics.instrumentation import CallPlan, Hook, Pass, PatchedCall, Recorder, RunState
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.current import OpenExport
from diagnostics.integrations.torch.exporting.fingerprints import (
    WeightHasher,
    get_file_path,
    hash_file,
)
from diagnostics.integrations.torch.exporting.monitors import CallMonitor
from diagnostics.integrations.torch.exporting.origins import Origins
from diagnostics.integrations.torch.exporting.programs import Call, ExportedGraphProgram
from diagnostics.integrations.torch.exporting.retention import Retention
from diagnostics.integrations.torch.exporting.stages import TorchStage

_CALL_NAME = "AOTInductor package"


class _ObservedCall(NamedTuple):
    """The inputs and outputs of the host's call of a package, and the package's file."""

    call: Call
    outputs: object
    file: Path | io.BytesIO | None


class _PackageProgram(Program[Call, Any]):
    """Returns the outputs of the host's call, because a rerun could change the buffers."""

    def __init__(self, digest: bytes) -> None:
        self.digest = digest
        self.observed_call: _ObservedCall | None = None

    @override
    def run(self, inputs: Call) -> Any:
        if self.observed_call is None or self.observed_call.call is not inputs:
            raise CheckSkippedError("the package was not called with these inputs")
        return self.observed_call.outputs

    @override
    def write_script(self, directory: Path, inputs: Call, role: str) -> ScriptPart | None:
        file = self.observed_call and self.observed_call.file
        if file is None or hash_file(file) != self.digest:
            raise CheckSkippedError("the package's file has changed since it was loaded")
        if isinstance(file, Path):
            shutil.copyfile(file, directory / "package.pt2")
        else:
            (directory / "package.pt2").write_bytes(file.getvalue())
        tensors = [leaf for leaf in inputs.leaves if isinstance(leaf, torch.Tensor)]
        torch.save(tensors, directory / "inputs.pt")
        return ScriptPart(_compat.PACKAGE_SCRIPT, ["import torch"])


class _PackageStage(TorchStage):
    headline = "The AOTInductor package does not compute what torch does"
    sides = "in torch", "in the package"

    def __init__(self, pass_: Pass, graph: ExportedGraphProgram, digest: bytes) -> None:
        self.package = _PackageProgram(digest)
        super().__init__(pass_, pass_.name, graph, self.package)
        self.input_spec = graph.exported.call_spec.in_spec
        self.is_stateful = graph.may_write_weights
        self.weight_hashes = WeightHasher().hash_weights(graph.get_weights())

    @override
    def explain(self, evidence: Evidence[Any, Any]) -> Explanation:
        assert isinstance(self.source, ExportedGraphProgram)
        details = []
        if violation := _compat.check_inputs(self.source.exported, evidence.sample.inputs.leaves):
            details.append(f"The inputs violate the export's constraints: {violation}")
        return self.create_explanation("AOTInductor", details)


class PackageCompilation(OpenExport):
    """A call of `aoti_compile_and_package`, whose package is added to the lineage by its digest."""

    def __init__(self, call: PatchedCall) -> None:
        super().__init__(call)
        self._exported: ExportedProgram | None = call.get_argument("exported_program")

    @override
    def check_result(self, pass_: Pass, result: object) -> None:
        if not self.settings.check_outputs or (exported := self._exported) is None:
            return
        recorder = pass_.recorder
        with skip_on_error(pass_):
            if (digest := hash_file(result)) is None:
                raise CheckSkippedError("the package could not be read")
            parent_key, graph = recorder.get_state(Origins).get_graph(exported)
            stage = _PackageStage(pass_, graph, digest)
            recorder.get_state(Lineage).add(pass_, digest, stage, parent_key)
            recorder.get_state(Retention).retain([exported], graph.get_tensors())

    @override
    def release(self) -> None:
        self._exported = None


class _PackageMonitor(CallMonitor):
    file: Path | io.BytesIO | None = None

    @override
    def check_call(self, pass_: Pass, call: Call, outputs: object) -> None:
        stage = self.stages[-1]
        assert isinstance(stage, _PackageStage)
        if stage.is_stateful:  # From now on its buffers differ from those of its source.
            self.sampler.stop()
        stage.package.observed_call = _ObservedCall(call, outputs, self.file)
        try:
            super().check_call(pass_, call, outputs)
        finally:
            stage.package.observed_call = None


class _SkipWarning(Hook):
    """Reports the pass as `not-checked` for `reason`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @override
    def before_pass(self, pass_: Pass) -> None:
        report_unchecked(pass_, self._reason)


class LoadedPackages(RunState):
    """The monitor of each loaded package, or the reason for a warning at its next call."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitors = weakref.WeakKeyDictionary[object, CallMonitor | str | None]()

    def add_package(self, call: PatchedCall, model: object) -> None:
        """Monitor the `model` that `call` has loaded, if its package was compiled in this run."""
        source = call.get_argument("path")
        digest = hash_file(source)
        stages = self.recorder.get_state(Origins).get_chain(digest)
        if stages and isinstance(stage := stages[-1], _PackageStage):
            settings = merge_settings(call.settings)
            monitor = _PackageMonitor(self.recorder, settings, _CALL_NAME, stages, stage.input_spec)
            monitor.weight_hashes = stage.weight_hashes
            monitor.file = get_file_path(source)
            if isinstance(source, io.BytesIO) and self.recorder.options.reproducers:
                monitor.file = io.BytesIO(source.getvalue())  # The host may close its buffer.
            self._monitors[model] = monitor

    def skip_package(self, model: object, reason: str) -> None:
        """Stop checking `model`, and report `reason` at its next call."""
        self._monitors[model] = reason

    def plan_call(self, call: PatchedCall) -> CallPlan | None:
        model = call.args[0]
        monitor = self._monitors.get(model, "the package was not compiled in this run")
        if not isinstance(monitor, str):
            return None if monitor is None else monitor.plan_call(call)
        self._monitors[model] = None
        return CallPlan(_CALL_NAME, [_SkipWarning(monitor)])
