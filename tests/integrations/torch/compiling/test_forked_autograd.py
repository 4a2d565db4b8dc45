import pytest

from diagnostics.checking import run_in_fork
from tests.support import needs

torch = needs.require_module("torch")
needs.require_module("torch._dynamo")
forked_autograd = needs.require_module("diagnostics.integrations.torch.compiling.forked_autograd")


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.factor = factor
        return x * factor, x + 1

    @staticmethod
    def backward(ctx, scaled_gradient, shifted_gradient):
        return None, scaled_gradient * ctx.factor + shifted_gradient


def compute_gradients(accumulates):
    torch.manual_seed(0)
    x, bias = torch.randn(3, 4, requires_grad=True), torch.randn(4).double().requires_grad_()
    hidden = Scale.apply(3, x)[0] + bias
    first, second = hidden.chunk(2, 1)
    loss = (first * second).sum() + hidden.softmax(-1).square().sum()
    if not accumulates:
        return [gradient.tolist() for gradient in torch.autograd.grad(loss, [hidden, x])]
    loss.backward()
    return x.grad.tolist(), bias.grad.tolist()


@needs.posix
@pytest.mark.parametrize("accumulates", [False, True])
def test_gradients_equal_those_of_the_engine(accumulates):
    def compute_in_child():
        torch.set_num_threads(1)
        forked_autograd.install_backward()
        return compute_gradients(accumulates)

    expected = compute_gradients(accumulates)
    torch.testing.assert_close(run_in_fork(compute_in_child, "the test"), expected)
