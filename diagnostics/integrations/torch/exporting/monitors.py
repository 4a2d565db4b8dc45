"""Checks sampled calls of an exported artifact against the earliest source that is unchanged."""

from collections.abc import Hashable, Sequence
from typing import Any, override

import torch

from diagnostics.checking import (
    CallSampler,
    CheckHook,
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    Match,
    Sample,
    check_chain,
    take_snapshot,
)
from diagnostics.instrumentation import CallPlan, Pass, PatchedCall, Recorder
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.modules import clone_dense_tensors, is_dense
from diagnostics.integrations.torch.eager.thread_modes import is_capturing_stream
from diagnostics.integrations.torch.exporting.current import ResultHook
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher
from diagnostics.integrations.torch.exporting.origins import drop_stale_stages
from diagnostics.integrations.torch.exporting.programs import Call, WeightHashes, flatten_outputs
from diagnostics.integrations.torch.exporting.stages import TorchStage


class CallMonitor:
    """Samples the calls of the artifact of `stages`. Each checked call is a pass `name`."""

    def __init__(
        self,
        recorder: Recorder,
        settings: CheckSettings,
        name: str,
        stages: Sequence[TorchStage],
        input_spec: Any,
    ) -> None:
        self.name = name
        self.stages = stages
        self.weight_hashes: WeightHashes = {}
        """The hashes of the weights that a source must still have to be a reference."""
        self.sampler = CallSampler(
            recorder, stages[-1].name, stages[0].reference_name, settings.get_check_calls()
        )
        self._recorder = recorder
        self._input_spec = input_spec

    def plan_call(self, call: PatchedCall) -> CallPlan | None:
        """Return the plan that checks `call`, or None if it is not sampled."""
        artifact, *args = call.args
        leaves = _compat.flatten_arguments(args, call.kwargs, self._input_spec)
        if leaves is None or call.recorder is not self._recorder or _is_tracing(leaves):
            return None
        if not self.sampler.should_check(tuple(map(_get_layout, leaves))):
            return None
        check = _CallCheck(self, artifact, leaves)
        return CallPlan(self.name, [check], check.set_result)

    def create_call(self, artifact: Any, leaves: Sequence[Any]) -> Call:
        """Return the inputs of a call that is about to run, with copies of those it may modify."""
        return Call(clone_dense_tensors(leaves))

    def check_call(self, pass_: Pass, call: Call, outputs: object) -> None:
        """Compare `outputs` with the earliest unchanged source. Stop sampling unless they match."""
        stages, reason = drop_stale_stages(self.stages, self.weight_hashes, WeightHasher())
        if not stages:
            self.sampler.stop()
            raise CheckSkippedError(reason)
        results = check_chain(pass_, stages, Sample(call, InputOrigin.CALL, actual=outputs))
        if stages[-1].has_failed or not any(
            isinstance(result.verdict, Match) for result in results
        ):
            self.sampler.stop()


class _CallCheck(ResultHook, CheckHook):
    """Copies the inputs before a sampled call, and checks its result afterwards."""

    def __init__(self, monitor: CallMonitor, artifact: object, leaves: Sequence[Any]) -> None:
        self._monitor = monitor
        self._arguments: tuple[object, Sequence[Any]] | None = artifact, leaves
        self._call: Call | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        super().before_pass(pass_)
        arguments, self._arguments = self._arguments, None
        assert arguments is not None
        with _compat.disable_profiler(), _compat.disable_modes():
            self._call = self._monitor.create_call(*arguments)

    @override
    def check_result(self, pass_: Pass, result: Any) -> None:
        if self._call is not None:
            with self._monitor.sampler.measure_check():
                self._monitor.check_call(pass_, self._call, take_snapshot(flatten_outputs(result)))

    @override
    def release(self) -> None:
        self._call = None


def _is_tracing(leaves: Sequence[Any]) -> bool:
    """Return whether the call has fake tensors or proxies, or is being traced or captured."""
    is_symbolic = (
        isinstance(leaf, torch.fx.Proxy) or (isinstance(leaf, torch.Tensor) and not is_dense(leaf))
        for leaf in leaves
    )
    return any(is_symbolic) or _compat.is_tracing() or is_capturing_stream()


def _get_layout(leaf: object) -> Hashable:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else None
