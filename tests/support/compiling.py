"""Checked calls of `torch.compile`, and faults to inject into its stages."""

import contextlib
from unittest import mock

from diagnostics.integrations.logging import record_logging
from diagnostics.integrations.torch import record_torch
from tests.support import needs
from tests.support.recorded import Run, create_context, get_region

torch = needs.require_module("torch")
aten = torch.ops.aten


def run_checked(function, raises=(), check_calls=None, **options):
    """Return the log of `function`, which must raise if and only if `raises` names a type."""
    context, has_raised = create_context(**options), False
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        with context, record_logging(), record_torch(check_outputs=True, check_calls=check_calls):
            function()
    except raises:
        has_raised = True
    assert has_raised == bool(raises)
    run = Run(context)
    assert run.notification_texts == []
    return run


def get_tally(run):
    """Return the numbers of matching, mismatching and skipped checks in `run`."""
    return tuple(run.bag["checks"][key] for key in ("agreed", "differed", "unchecked"))


def get_coverage(run):
    """Return the numbers of checked and total calls, by stage."""
    return {row["name"]: (row["checked"], row["total"]) for row in run.bag["checks"]["stages"]}


def get_skipped_steps(run):
    return [entry["name"] for entry in run.passes if entry.get("skipped")]


def get_failures(run):
    return [result for result in run.results if result["level"] in ("warning", "error")]


def get_failure_ids(run):
    return [result["ruleId"] for result in get_failures(run)]


def get_line_offset(result, function):
    """Return the line of `result`, counted from the `def` of `function`."""
    return get_region(result)["startLine"] - function.__code__.co_firstlineno


def compute_chain(x, weight):
    hidden = (x @ weight).sin()
    squashed = hidden.tanh()
    return (squashed * 2).sum(-1)


def call_chain(has_backward=False, **options):
    """Compile `compute_chain` with `options` and call it. Return the output and the gradient."""
    weight = torch.randn(4, 4, requires_grad=has_backward)
    output = torch.compile(compute_chain, **options)(torch.randn(3, 4), weight)
    if has_backward:
        output.sum().backward()
    return output, weight.grad


def create_backend(transform):
    """Return a backend whose outputs are `transform` of the graph's outputs."""
    return lambda module, examples: lambda *inputs: transform(*module(*inputs))


@contextlib.contextmanager
def inject_entries(table, entries):
    """Patch `table` with the FX graph cache off, because its keys do not cover `entries`."""
    with mock.patch.dict(table, entries), torch._inductor.config.patch(fx_graph_cache=False):
        yield


def inject_decomposition(operator, function):
    from torch._inductor.decomposition import select_decomp_table

    return inject_entries(select_decomp_table(), {operator: function})


def inject_lowering(operator, function):
    from torch._inductor.lowering import lowerings

    return inject_entries(lowerings, {operator: function})


def inject_tanh_decomposition():
    return inject_decomposition(aten.tanh.default, torch.sigmoid)


def inject_tanh_lowering():
    from torch._inductor.lowering import lowerings

    return inject_lowering(aten.tanh.default, lowerings[aten.sigmoid.default])


def replace_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = aten.sigmoid.default


def inject_graph_pass():
    return torch._inductor.config.patch(post_grad_custom_post_pass=replace_tanh)


def inject_pattern(extra_check=lambda match: True):
    from torch._inductor import pattern_matcher as matcher
    from torch._inductor.fx_passes.post_grad import pass_patterns

    def cheaper_tanh(match, x):
        match.output_node().target = aten.sigmoid.default

    tanh = matcher.CallFunction(aten.tanh.default, matcher.Arg())
    entry = matcher.GraphPatternEntry(tanh, extra_check, cheaper_tanh)
    key = "call_function", aten.tanh.default
    return inject_entries(pass_patterns[1].patterns, {key: [entry]})


@contextlib.contextmanager
def inject_tracing_fault():
    """Make Dynamo trace `Tensor.floor` as `Tensor.ceil`."""
    from torch._dynamo.variables.tensor import TensorVariable

    original = TensorVariable.call_method

    def call_method(self, tx, name, args, kwargs):
        return original(self, tx, "ceil" if name == "floor" else name, args, kwargs)

    with mock.patch.object(TensorVariable, "call_method", call_method):
        yield


def replace_tanh_backend(module, examples):
    for node in module.graph.find_nodes(op="call_method", target="tanh"):
        node.target = "sigmoid"
    module.recompile()
    return module.forward
