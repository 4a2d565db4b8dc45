"""The rules of the `torch.compile` checks, whose ids never change, and their stages' base class."""

from typing import Any, override

from diagnostics import Level, Rule
from diagnostics.checking import Aspect, Mismatch, Program, Stage

COMPILED_DIFFERS = Rule(
    "DIAG134",
    "compiled-differs",
    "{culprit} changed what '{function}' computes: {difference}.",
    "Code from torch.compile does not compute what eager torch does.",
    "Sampled calls of each compiled graph are compared with eager torch: its outputs, the inputs "
    "that it writes to, and its gradients. The message names the stage of the compiler, and the "
    "decomposition, pattern, graph pass or lowering if one was found. The location is the line of "
    "the first value that differs.",
    level=Level.ERROR,
)

TRACING_NOT_COMPARED = Rule(
    "DIAG135",
    "tracing-not-compared",
    "Dynamo's tracing of '{function}' was not compared with the function itself: {reason}.",
    "A compiled function could not be compared with the function itself.",
    "Its graph is still compared with eager torch, which detects errors in the backend but not in "
    "tracing. To detect those, compare the function's outputs with and without torch.compile.",
    level=Level.NOTE,
)


class CompileStage[Inputs](Stage[Inputs, dict[str, Any]]):
    """A component of `torch.compile`. The keys of its outputs are their descriptions."""

    rule = COMPILED_DIFFERS
    sides = "in eager torch", "when compiled"
    output_name = None
    reference_name = "eager torch"

    def __init__(
        self,
        name: str,
        function_name: str,
        before: Program[Inputs, dict[str, Any]],
        after: Program[Inputs, dict[str, Any]],
    ) -> None:
        super().__init__(name, before, after)
        self.function_name = function_name

    @property
    @override
    def subject(self) -> str:
        return self.name

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        difference = self.format_difference(mismatch, variation)
        if mismatch.aspect is Aspect.FAILURE:
            difference = f"the compiled code {mismatch.actual.symptom}, and eager torch does not"
        return self.rule.format_message(
            culprit=subject, function=self.function_name, difference=difference
        )
