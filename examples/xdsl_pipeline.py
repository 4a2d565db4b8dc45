"""An xDSL pass pipeline with one buggy pass, checked by xDSL's verifier and interpreter.

python examples/xdsl_pipeline.py
diagnostics show xdsl.sarif
diagnostics bisect examples/xdsl_pipeline.py
"""

import sys

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func
from xdsl.interpreter import Interpreter
from xdsl.interpreters.arith import ArithFunctions
from xdsl.interpreters.func import FuncFunctions
from xdsl.parser import Parser
from xdsl.passes import ModulePass, PassPipeline
from xdsl.rewriter import Rewriter
from xdsl.transforms import get_all_passes

from diagnostics import DiagnosticContext, record_pass, should_run

PROGRAM = """
func.func @main(%x : i32) -> i32 {
  %zero = arith.constant 0 : i32
  %two = arith.constant 2 : i32
  %same = arith.addi %x, %zero : i32
  %square = arith.muli %same, %same : i32
  %again = arith.muli %same, %same : i32
  %sum = arith.addi %square, %again : i32
  %half = arith.divsi %x, %two : i32
  %result = arith.addi %sum, %half : i32
  func.return %result : i32
}
"""
PIPELINE = "canonicalize,cse,divide-by-shifting,dce"
INPUTS = (0, 6, 7, -7)


class DivideByShifting(ModulePass):
    """The injected bug. Its IR is valid, but -7 / 2 is -3, whereas -7 >> 1 is -4."""

    name = "divide-by-shifting"

    def apply(self, ctx, op):
        for division in [child for child in op.walk() if isinstance(child, arith.DivSIOp)]:
            divisor = division.rhs.owner
            if isinstance(divisor, arith.ConstantOp) and divisor.value.value.data == 2:
                one = arith.ConstantOp.from_int_and_width(1, 32)
                Rewriter.replace_op(division, [one, arith.ShRSIOp(division.lhs, one)])


def interpret_module(module):
    """Return the result of the function `main` in `module` for each of `INPUTS`."""
    interpreter = Interpreter(module)
    interpreter.register_implementations(ArithFunctions())
    interpreter.register_implementations(FuncFunctions())
    results = {x: interpreter.call_op("main", (builtin.IntegerAttr(x, 32),)) for x in INPUTS}
    return {f"main({x})": result.value.data for x, (result,) in results.items()}


def optimize_module(ctx, module):
    """Run `PIPELINE` like `PassPipeline.apply`, with each pass recorded and skippable."""
    available_passes = get_all_passes() | {DivideByShifting.name: lambda: DivideByShifting}
    for pass_ in PassPipeline.parse_spec(available_passes, PIPELINE).passes:
        if should_run(pass_.name):
            with record_pass(
                pass_.name,
                ir=lambda: str(module),
                verify=module.verify,
                outputs=lambda: interpret_module(module),
                location=pass_.apply,
            ):
                pass_.apply(ctx, module)


def main():
    ctx = Context()
    for dialect in (builtin.Builtin, arith.Arith, func.Func):
        ctx.load_dialect(dialect)
    module = Parser(ctx, PROGRAM).parse_module()
    with DiagnosticContext("xdsl-pipeline", "1.0.0", output="xdsl.sarif") as context:
        optimize_module(ctx, module)
    context.show()
    return 1 if context.error_count else 0


if __name__ == "__main__":
    sys.exit(main())
