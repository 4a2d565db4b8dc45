"""The faults, as a function of the probe's operand in torch and as nodes in ONNX."""

from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

# The unit of a fault's size. In float32 it is where `same` stops accepting by `allclose`.
UNITS = {torch.float32: 2.0**-16, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}

_CHANNEL = 5
_ELEMENT = 777


class Fault(NamedTuple):
    kind: Literal["scale", "channel", "element", "swap"]
    multiple: float = 0
    """The size, in `UNITS`."""

    def get_terms(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[np.ndarray, ...]:
        """Return the float32 factor and offset that the fault applies to the probe's result."""
        size = self.multiple * UNITS[dtype]
        factor, offset = np.ones(shape, "float32"), np.zeros(shape, "float32")
        if self.kind == "scale":
            factor += size
        elif self.kind == "channel":
            factor[..., _CHANNEL] += size
        elif self.kind == "element":
            offset.flat[_ELEMENT] = size
        return factor, offset

    def apply(self, result: torch.Tensor) -> torch.Tensor:
        """Return the probe's `result`, or its gradient, with the fault.

        "swap" turns `tanh(x)` into `softsign(x)`.
        """
        if self.kind == "swap":
            operand = result.float().clamp(-0.999, 0.999).atanh()
            return torch.nn.functional.softsign(operand).to(result.dtype)
        factor, offset = map(torch.from_numpy, self.get_terms(result.shape, result.dtype))
        return (result * factor + offset * result.float().square().mean().sqrt()).to(result.dtype)

    def inject(self, model: ir.Model, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Edit the probe of an ONNX `model` in place."""
        [probe] = (node for node in model.graph if node.op_type == "Tanh")
        if self.kind == "swap":
            probe.op_type = "Softsign"
            return
        result, consumers = probe.outputs[0], list(probe.outputs[0].uses())
        tape = ir.tape.Tape()
        value = tape.op("Cast", [result], {"to": ir.DataType.FLOAT})
        for operator, term in zip(("Mul", "Add"), self.get_terms(shape, dtype), strict=True):
            value = tape.op(operator, [value, tape.op("Constant", [], {"value": ir.tensor(term)})])
        value = tape.op("Cast", [value], {"to": result.dtype})
        for index, node in enumerate(tape.nodes):
            node.outputs[0].name = f"fault_{index}"
        model.graph.insert_after(probe, tape.nodes)
        for node, index in consumers:
            node.replace_input_with(index, value)


FAULTS = [
    *(Fault("scale", multiple) for multiple in (1, 2, 4, 8, 32)),
    *(Fault("channel", multiple) for multiple in (8, 32, 128)),
    *(Fault("element", multiple) for multiple in (32, 128, 512)),
    Fault("swap"),
]
