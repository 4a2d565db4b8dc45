"""An unmodified script in which a real optimizer bug produces an incorrect model.

diagnostics run --check-outputs examples/optimize_model.py

The model divides by |x| + 1e-9. onnxscript 0.7.2 treats that as |x| + 0, so 0 becomes NaN.
"""

import onnx_ir as ir
import onnxscript.optimizer

model = ir.from_onnx_text("""
    <ir_version: 10, opset_import: ["": 18]>
    sign (float[4] x) => (float[4] y) <float epsilon = {1e-9}> {
        [measure] size = Abs(x)
        [guard] safe = Add(size, epsilon)
        [divide] y = Div(x, safe)
    }
""")
onnxscript.optimizer.optimize(model)
