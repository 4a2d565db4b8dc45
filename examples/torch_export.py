"""An unmodified script whose ONNX export fails on two unsupported operators.

    diagnostics run examples/torch_export.py

torch reports only the first operator. The log has both, at their source lines.
"""

import torch


@torch.library.custom_op("mylib::fancy", mutates_args=())
def fancy(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


@torch.library.custom_op("mylib::shiny", mutates_args=())
def shiny(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


fancy.register_fake(torch.empty_like)
shiny.register_fake(torch.empty_like)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        return fancy(self.linear(x))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(), Block())

    def forward(self, x):
        return shiny(self.blocks(x)).relu()


if __name__ == "__main__":
    torch.onnx.export(Model().eval(), (torch.ones(2, 8),), "model.onnx", dynamo=True)
