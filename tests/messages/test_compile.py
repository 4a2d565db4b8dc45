"""The full text of the messages about `torch.compile`. No other test matches their wording."""

import re

import pytest

from tests.support import compiling, needs
from tests.support.compiling import call_chain, create_backend, run_checked, torch
from tests.support.recorded import get_markdown, parse_blocks

dynamo = needs.require_module("torch._dynamo")

pytestmark = pytest.mark.filterwarnings("ignore")

DECOMPOSED = "aot_eager_decomp_partition"


def get_paragraphs(result):
    """Return the text of `result`, without the lines that every check has and with N for floats."""
    common = ("Cause", "Against a run", "Tolerance", "The inputs were", "For a reproducer")
    markdown = get_markdown(result).partition("## Exception log")[0].partition("*In pass")[0]
    texts = (text for _, text in parse_blocks(markdown) if not text.startswith(common))
    return [re.sub(r"-?\d+\.\d+(e-\d+)?", "N", text) for text in texts]


def check_call(function, backend, **options):
    compiled = torch.compile(function, backend=backend)
    return run_checked(lambda: compiled(torch.tensor([0.5])), **options).results[0]


def raise_error(*args):
    raise NotImplementedError("no kernel")


def test_step_of_the_backend():
    with compiling.inject_tanh_decomposition():
        result = check_call(lambda x: x.tanh(), DECOMPOSED)
    assert get_paragraphs(result) == [
        "Inductor's decomposition of aten.tanh changed what '<lambda>' computes: output[0] is N in "
        "eager torch, but N when compiled (off by N).",
        "DIAGNOSTICS_SKIP=decomposition:aten.tanh avoids it.",
        "Failing stage: AOTAutograd",
    ]


def test_crash_of_a_step():
    with compiling.inject_decomposition(compiling.aten.tanh.default, raise_error):
        run = run_checked(lambda: call_chain(backend=DECOMPOSED), dynamo.exc.BackendCompilerFailed)
    assert get_paragraphs(run.only_result)[0] == (
        "Inductor's decomposition of aten.tanh failed to compile 'compute_chain': "
        "NotImplementedError: no kernel."
    )


def test_crash_of_a_backend():
    result = check_call(lambda x: x + 1, raise_error, raises=dynamo.exc.BackendCompilerFailed)
    assert get_paragraphs(result)[0] == (
        "The backend 'raise_error' failed to compile '<lambda>': NotImplementedError: no kernel."
    )


@pytest.mark.parametrize(
    ("function", "difference"),
    [
        (
            lambda x: [x],
            "no output aliases an input in eager torch, but output aliases 'x' when compiled",
        ),
        (
            lambda x: [x.neg_() * -1],
            "the set of mutated inputs is empty in eager torch, but 'x' when compiled",
        ),
        (
            raise_error,
            "the compiled code raises NotImplementedError: no kernel, and eager torch does not",
        ),
    ],
)
def test_backend_of_the_user(function, difference):
    def compile_graph(module, examples):
        return function

    raises = NotImplementedError if function is raise_error else ()
    assert get_paragraphs(check_call(lambda x: x * 1, compile_graph, raises=raises)) == [
        f"The backend 'compile_graph' changed what '<lambda>' computes: {difference}."
    ]


def test_tracing():
    with compiling.inject_tracing_fault():
        result = check_call(lambda x: x.floor(), "eager")
    difference = "is N in eager torch, but N when compiled (off by 1)"
    assert get_paragraphs(result) == [
        f"Dynamo's tracing changed what '<lambda>' computes: the result[0] {difference}.",
        f"The first value that differs: 'ceil'[0] {difference}",
        'The backend is not the cause: it differs with backend="eager" too.',
    ]


def test_function_that_is_not_compared():
    def increment(x):
        return x + 1 if torch.compiler.is_compiling() else raise_error()

    assert get_paragraphs(check_call(increment, create_backend(lambda y: [y]))) == [
        "Dynamo's tracing of 'increment' was not compared with the function itself: the uncompiled "
        "function raises NotImplementedError: no kernel."
    ]
