"""ResNet-18 through `torch.export` and an AOTInductor package."""

import timm
import torch

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
program = torch.export.export(model, (torch.zeros(1, 3, 224, 224),))
torch._inductor.aoti_compile_and_package(program, package_path="resnet18.pt2")

compiled = torch._inductor.aoti_load_package("resnet18.pt2")
image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
print("class:", compiled(image).argmax().item())
