"""The axes that the user declared dynamic, and the source lines that fixed or narrowed them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument

from diagnostics import Diagnostic, Level
from diagnostics.checking import Array
from diagnostics.instrumentation import (
    Recorder,
    convert_frame_summaries,
    get_cause_chain,
    get_model_frames,
    get_stack_locations,
    parse_stack_trace,
)
from diagnostics.integrations.rules import FIXED_AXIS, NARROWED_AXIS
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.programs import get_user_inputs
from diagnostics.integrations.torch.locations import Frames, report_at_location, select_location

# Torch assumes that most sizes are at least 2, whatever the model does.
_ASSUMED_MIN_SIZE = 2


class InputAxis(NamedTuple):
    """An axis of one of the ONNX model's inputs."""

    input_index: int
    axis: int

    def get_size(self, arrays: Mapping[str, Array]) -> int:
        return int(list(arrays.values())[self.input_index].shape[self.axis])


class SizeRange(NamedTuple):
    lower: float = 0
    upper: float = math.inf

    def contains(self, size: int) -> bool:
        return self.lower <= size <= self.upper


class _AxisRequest(NamedTuple):
    """One dynamic axis in `dynamic_shapes`."""

    leaf_index: int
    """The index of the tensor in the flattened arguments."""
    path: str
    """The path of the tensor from the arguments by name, such as `['batch']['ids']`."""
    axis: int
    dimension: Any

    @property
    def source_name(self) -> str:
        """The name of the size in torch's guards."""
        return f"L{self.path}.size()[{self.axis}]"

    @property
    def sizes(self) -> SizeRange:
        lower, upper = (getattr(self.dimension, bound, None) for bound in ("min", "max"))
        return SizeRange(float(lower or 0), math.inf if upper is None else float(upper))

    @property
    def is_automatic(self) -> bool:
        return getattr(getattr(self.dimension, "type", None), "name", None) == "AUTO"

    @property
    def message_fields(self) -> dict[str, object]:
        name = getattr(self.dimension, "__name__", None)
        return {
            "axis": f"{self.axis} ('{name}')" if name else self.axis,
            "input": self.path.replace("['", "", 1).replace("']", "", 1),
        }


class _Constraint(NamedTuple):
    """A restriction of a size to a range or to one value, which torch made during tracing."""

    source_names: list[str]
    sizes: SizeRange
    frames: Frames
    is_from_operator: bool = False
    """Whether an operator imposed it, as a convolution does for its kernel size, and not a branch.
    """


class Narrowing:
    """A limit that torch put on an axis. The ONNX model does not enforce it."""

    def __init__(
        self, request: _AxisRequest, input_axis: InputAxis, cause: _Constraint, is_upper: bool
    ) -> None:
        self.input_axis = input_axis
        self.cause = cause
        limit = int(cause.sizes.upper if is_upper else cause.sizes.lower)
        self._sizes = SizeRange(upper=limit) if is_upper else SizeRange(lower=limit)
        self._is_automatic = request.is_automatic
        self._diagnostic: Diagnostic | None = None
        sizes_text = f"up to {limit}" if is_upper else f"from {limit} up"
        self.message_fields = request.message_fields | {"sizes": sizes_text}
        self.first_excluded_size = limit + 1 if is_upper else limit - 1
        self.is_harmless = cause.is_from_operator and not is_upper
        """Whether, outside the range, the module itself fails or the export is still correct."""
        self.has_error = False
        """Whether a check has reported that the export is wrong outside the range."""

    def excludes(self, arrays: Mapping[str, Array]) -> bool:
        """Return whether the size of the axis in `arrays` is outside the narrowed range."""
        return not self._sizes.contains(self.input_axis.get_size(arrays))

    def report(self, recorder: Recorder, level: Level | None = None) -> Diagnostic:
        """Report `narrowed-axis` once, and return it. `level` overrides the default level."""
        if self._diagnostic is None:
            if level is None and (self.is_harmless or self._is_automatic):
                level = Level.NOTE
            frames = self.cause.frames
            self._diagnostic = report_at_location(
                recorder,
                NARROWED_AXIS,
                select_location(frames),
                frames,
                level,
                **self.message_fields,
            )
        return self._diagnostic


class AxisTrace:
    """The dynamic axes that the user requested, and the constraints that tracing put on them."""

    def __init__(self) -> None:
        self.requests: list[_AxisRequest] = []
        self.constraints: list[_Constraint] = []

    def extend(self, earlier: AxisTrace) -> None:
        """Continue from `earlier`, the trace of the stage that produced this stage's input."""
        self.requests, self.constraints = earlier.requests, list(earlier.constraints)

    def record_requests(self, module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        """Store the dynamic axes in `dynamic_shapes`, unless an earlier call has stored some."""
        if self.requests or not dynamic_shapes:
            return
        leaf_ids = [id(leaf) for leaf in _compat.get_leaves((args, kwargs or {}))]
        try:
            entries = _compat.match_dynamic_shapes(module, args, kwargs, dynamic_shapes)
        except RuntimeError, TypeError, ValueError:  # Torch is about to report the same.
            return
        for path, tensor, axes in entries:
            if isinstance(tensor, torch.Tensor) and id(tensor) in leaf_ids:
                # One tensor may be the example for several arguments.
                leaf_ids[leaf_index := leaf_ids.index(id(tensor))] = 0
                dimensions = axes.items() if isinstance(axes, Mapping) else enumerate(axes or ())
                self.requests += [
                    _AxisRequest(leaf_index, path, axis % tensor.ndim, dimension)
                    for axis, dimension in dimensions
                    if not (isinstance(dimension, int | None) or dimension == Dim.STATIC)
                ]

    def record_constraint(self, shape_env: Any, symbol: Any, lower: Any, upper: Any) -> None:
        """Store the restriction of `symbol` to `[lower, upper]`, with the line being traced."""
        if self.requests and (names := _compat.get_symbol_source_names(shape_env, symbol)):
            stack = get_stack_locations()
            is_from_operator = any(frame.function == "__torch_dispatch__" for frame in stack)
            sizes, frames = SizeRange(float(lower), float(upper)), _get_traced_frames(stack)
            self.constraints.append(_Constraint(names, sizes, frames, is_from_operator))

    def find_specialization(self, request: _AxisRequest, size: int | None) -> _Constraint | None:
        """Return the constraint that fixed `request`'s axis, or else another axis to `size`."""
        specializations = [
            constraint
            for constraint in self.constraints
            if constraint.sizes.lower == constraint.sizes.upper
        ]
        direct = (match for match in specializations if request.source_name in match.source_names)
        indirect = (match for match in specializations if match.sizes.lower == size)
        return next(direct, None) or next(indirect, None)

    def get_range_constraints(self) -> list[_Constraint]:
        return [
            constraint
            for constraint in self.constraints
            if constraint.sizes.lower != constraint.sizes.upper
        ]


class AxisReport:
    """Reports the requests in `trace` that one ONNX export did not fulfil."""

    def __init__(self, recorder: Recorder, trace: AxisTrace) -> None:
        self._recorder = recorder
        self._trace = trace
        self._fixed_diagnostics: dict[str, Diagnostic] = {}
        self.requested_sizes: dict[InputAxis, SizeRange] = {}
        self.narrowings: list[Narrowing] = []

    def check_program(self, exported: ExportedProgram) -> None:
        """Report the fixed axes of `exported`, the input of the translation, and collect narrowed
        ones.
        """
        inputs = get_user_inputs(exported)
        for request in self._trace.requests:
            size = inputs[request.leaf_index][0].meta["val"].shape[request.axis]
            earlier_specs = (spec for _, spec in inputs[: request.leaf_index])
            input_index = sum(not isinstance(spec.arg, ConstantArgument) for spec in earlier_specs)
            input_axis = InputAxis(input_index, request.axis)
            self.requested_sizes[input_axis] = request.sizes
            if isinstance(size, int) or size.node.expr.is_number:
                self._report_fixed(request, size if isinstance(size, int) else int(size.node.expr))
            elif (allowed := exported.range_constraints.get(size.node.expr)) is not None:
                if allowed.is_singleton():
                    self._report_fixed(request, int(allowed.lower))
                else:
                    sizes = SizeRange(float(allowed.lower), float(allowed.upper))
                    self._add_narrowings(request, input_axis, sizes)

    def report_narrowings(self) -> None:
        """Report the narrowings that the check of outputs, which runs first, has not reported."""
        for narrowing in self.narrowings:
            if not narrowing.has_error:
                narrowing.report(self._recorder)

    def explain_exception(self, exception: Exception) -> None:
        """Attribute `exception` to the affected axes, if it reports violated constraints."""
        text = str(get_cause_chain(exception)[-1])
        if "Constraints violated" not in text and "conflicts between user-specified" not in text:
            return
        requests = [request for request in self._trace.requests if not request.is_automatic]
        diagnostics = [
            self._report_fixed(request, int(specialization.sizes.lower))
            for request in requests
            if (specialization := self._trace.find_specialization(request, None))
        ]
        if not diagnostics:
            for request in requests:
                self._add_traced_narrowings(request)
            diagnostics = [
                narrowing.report(self._recorder, Level.ERROR) for narrowing in self.narrowings
            ]
        if diagnostics := [
            diagnostic for diagnostic in diagnostics if self._recorder.owns_diagnostic(diagnostic)
        ]:
            self._recorder.failures.register_results(exception, diagnostics)

    def _add_traced_narrowings(self, request: _AxisRequest) -> None:
        """Add the narrowings of `request` from the constraints, since the export has failed."""
        constraints = self._trace.get_range_constraints()
        if ranges := [
            constraint.sizes
            for constraint in constraints
            if request.source_name in constraint.source_names
        ]:
            sizes = SizeRange(
                max(size_range.lower for size_range in ranges),
                min(size_range.upper for size_range in ranges),
            )
            self._add_narrowings(request, InputAxis(request.leaf_index, request.axis), sizes)

    def _add_narrowings(
        self, request: _AxisRequest, input_axis: InputAxis, sizes: SizeRange
    ) -> None:
        """Add a narrowing for each bound of `sizes` that is tighter than `request` declares."""
        is_narrowed = {
            "lower": sizes.lower > max(request.sizes.lower, _ASSUMED_MIN_SIZE),
            "upper": sizes.upper < request.sizes.upper,
        }
        for bound in filter(is_narrowed.get, is_narrowed):
            # An axis may also be narrowed through another that it equals.
            causes = [
                constraint
                for constraint in self._trace.get_range_constraints()
                if constraint.frames and getattr(constraint.sizes, bound) == getattr(sizes, bound)
            ]
            cause = max(
                causes,
                key=lambda candidate: request.source_name in candidate.source_names,
                default=None,
            )
            if cause is not None and all(other.cause is not cause for other in self.narrowings):
                self.narrowings.append(Narrowing(request, input_axis, cause, bound == "upper"))

    def _report_fixed(self, request: _AxisRequest, size: int) -> Diagnostic:
        """Report `fixed-axis` once for `request`, and return the diagnostic."""
        if request.source_name not in self._fixed_diagnostics:
            specialization = self._trace.find_specialization(request, size)
            frames = specialization.frames if specialization else ()
            self._fixed_diagnostics[request.source_name] = report_at_location(
                self._recorder,
                FIXED_AXIS,
                select_location(frames),
                frames,
                Level.NOTE if request.is_automatic else None,
                size=size,
                **request.message_fields,
            )
        return self._fixed_diagnostics[request.source_name]


def _get_traced_frames(stack: Frames) -> Frames:
    """Return the model's stack: Dynamo's, that of the real `stack`, or that of a retraced node."""
    functions = [frame.function for frame in stack]
    candidates = (
        convert_frame_summaries(_compat.get_traced_stack()),
        stack[: functions.index("_export")] if "_export" in functions else stack,
        parse_stack_trace(torch.fx.traceback.get_current_meta().get("stack_trace")),
    )
    return next(filter(get_model_frames, candidates), [])
