"""MiniLM through ONNX export, onnxruntime's transformer fusions and int8 quantization."""

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers import optimizer

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL_NAME)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)


def tokenize(*sentences):
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}


model, example = Embedder().eval(), tokenize("An example.", "A somewhat longer example.")
shapes = {name: {0: "batch", 1: "sequence"} for name in example}
torch.onnx.export(model, (), "minilm.onnx", kwargs=example, dynamic_shapes=shapes, verbose=False)

fused = optimizer.optimize_model("minilm.onnx", "bert", num_heads=12, hidden_size=384, opt_level=0)
fused.save_model_to_file("fused.onnx")
options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
quantize_dynamic(
    "fused.onnx", "int8.onnx", per_channel=True, reduce_range=True, extra_options=options
)

inputs = tokenize("The cat sat on the mat.", "Compilers have bugs.", "Hello")
session = onnxruntime.InferenceSession("int8.onnx")
[embeddings] = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
print("embeddings:", embeddings.shape)
