"""Correct output of the real compiler passes, and is fully checked."""

import pytest

from tests.support import needs
from tests.support.compiling import get_coverage, get_failures, run_checked, torch

needs.require_program("g++")

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL_CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


@pytest.mark.parametrize(
    ("name", "backend"), [("Bert", "inductor"), ("GPT2", "aot_eager"), ("ViT", "aot_eager")]
)
def test_transformer_and_its_tracing_are_checked(name, backend):
    transformers = needs.require_module("transformers")
    sizes = {"image_size": 8, "patch_size": 4} if name == "ViT" else {"vocab_size": 20}
    config = getattr(transformers, f"{name}Config")(**SMALL_CONFIG, **sizes)
    model = getattr(transformers, f"{name}Model")(config).eval()
    example = torch.randn(2, 3, 8, 8) if name == "ViT" else torch.randint(20, (2, 5))
    with torch.no_grad():
        run = run_checked(lambda: torch.compile(model, backend=backend)(example))
    assert get_failures(run) == []
    assert get_coverage(run) == {f"compiled {name}Model": (1, 1), f"traced {name}Model": (1, 1)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_step_is_checked(dtype):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile
    def train(x, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    run = run_checked(lambda: train(torch.randn(6, 4, dtype=dtype), torch.randint(3, (6,))))
    assert get_failures(run) == []
    assert {"traced train", "compiled train", "compiled train (backward)", "compiled step"} <= {
        name for name, counts in get_coverage(run).items() if counts == (1, 1)
    }


def test_flips_from_bfloat16_rounding_are_no_mismatch():
    def discretize(x, weight):
        hidden = (x * weight + x).tanh() * weight
        return hidden.argmax(-1), (hidden * 7).round()

    torch.manual_seed(0)
    inputs = torch.randn(500, 16).bfloat16(), torch.randn(16).bfloat16()
    outputs = []
    run = run_checked(lambda: outputs.extend(torch.compile(discretize)(*inputs)))
    assert not any(map(torch.equal, outputs, discretize(*inputs), strict=True))
    assert "error" not in run.levels


def use_cond(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), [x])


def use_checkpoint(x):
    return torch.utils.checkpoint.checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False)


def use_functorch(x):
    return torch.func.vmap(torch.func.grad(lambda y: y.sin().sum()))(x)


def use_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x


def return_views(x):
    hidden = x.sin()
    return hidden[0], hidden.t(), x[1]


@pytest.mark.parametrize(
    "function", [use_cond, use_checkpoint, use_functorch, use_autocast, return_views]
)
def test_special_graph_is_checked_forward_and_backward(function):
    needs.require_module("torch.utils.checkpoint")

    def train():
        outputs = torch.compile(function, backend="aot_eager")(torch.rand(3, 3).requires_grad_())
        sum(output.sum() for output in outputs).backward()

    run = run_checked(train)
    coverage, name = get_coverage(run), f"compiled {function.__name__}"
    assert get_failures(run) == []
    assert coverage[name] == coverage[f"{name} (backward)"] == (1, 1)
