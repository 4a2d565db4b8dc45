"""distilgpt2, exported with a KV cache and left padding, and then used to generate tokens."""

import onnxruntime
import torch
import transformers

MODEL_NAME = "distilbert/distilgpt2"
NEW_TOKEN_COUNT = 4


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME)

    def forward(self, input_ids, attention_mask, past):
        cache = transformers.DynamicCache()
        for index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, index)
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, past[0].shape[2] :]
        result = self.model(
            input_ids, attention_mask=attention_mask, position_ids=positions, past_key_values=cache
        )
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return result.logits[:, -1], *present


tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
prompts = [
    "The compiler turned the graph into a much faster",
    "My favourite colour has always been",
]
batch = tokenizer(prompts, padding=True, return_tensors="pt")
ids, mask = batch["input_ids"], batch["attention_mask"]
decoder = Decoder().eval()
config = decoder.model.config
empty = torch.zeros(len(prompts), config.n_head, 0, config.n_embd // config.n_head)
with torch.no_grad():
    _, *past = decoder(ids[:, :-3], mask[:, :-3], [empty] * (2 * config.n_layer))
ids = ids[:, -3:].contiguous()

past_names = [f"past_{index}" for index in range(len(past))]
torch.onnx.export(
    decoder,
    (ids, mask, past),
    "distilgpt2.onnx",
    input_names=["input_ids", "attention_mask", *past_names],
    dynamic_shapes=(
        {0: "batch", 1: "new"},
        {0: "batch", 1: "total"},
        [{0: "batch", 2: "past"}] * len(past),
    ),
    verbose=False,
)

session = onnxruntime.InferenceSession("distilgpt2.onnx")
past, tokens = [tensor.numpy() for tensor in past], []
for _ in range(NEW_TOKEN_COUNT):
    feed = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    logits, *past = session.run(None, feed | dict(zip(past_names, past, strict=True)))
    tokens.append(ids := torch.from_numpy(logits).argmax(1, keepdim=True))
    mask = torch.cat([mask, torch.ones_like(ids)], 1)
print(tokenizer.batch_decode(torch.cat(tokens, 1)))
