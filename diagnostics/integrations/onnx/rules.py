"""The rules that the checks of sessions and `diagnostics compare` report. Their ids are stable."""

from diagnostics import Level, Rule

SESSION_DIFFERS = Rule(
    "DIAG140",
    "session-differs",
    "{culprit} changed the outputs: {difference}.",
    "onnxruntime's graph optimizations change what a model computes.",
    "Sampled runs of each session are compared with the same model, unoptimized, on the same "
    "inputs. The result names the optimizer, and a disabled_optimizers that was seen to avoid the "
    "fault. The location is the model's line if the file has torch's metadata.",
    level=Level.ERROR,
)
SESSION_FAILS = Rule(
    "DIAG141",
    "session-fails",
    "{culprit} made a working model fail to {verb}: {cause}.",
    "A model works on onnxruntime only without its graph optimizations.",
    "onnxruntime's own message may call the model invalid, but it refers to the graph that its "
    "optimizers produced. The result names the optimizer, and a disabled_optimizers that was "
    "seen to avoid the fault.",
    level=Level.ERROR,
)
MODELS_DIFFER = Rule(
    "DIAG142",
    "models-differ",
    "The models differ: {difference}.",
    "diagnostics compare found that two ONNX models compute different outputs.",
    "The location is the node that contributes most to the error of the outputs. To accept some "
    "error, as after quantization, pass --min-cosine, --rtol or --atol.",
    level=Level.ERROR,
)
KERNEL_DIFFERS = Rule(
    "DIAG143",
    "kernel-differs",
    "onnxruntime's kernel for {operator} computes a wrong result: {difference}.",
    "A kernel of onnxruntime does not compute what ONNX defines.",
    "The model matches its source when onnx.reference computes the node, so the export or pass "
    "that produced it is correct. The location is the model's line if the file has torch's "
    "metadata.",
    level=Level.ERROR,
)
