"""ONNX passes and rewrite rules with injected faults."""

from tests.support import needs

ir = needs.require_module("onnx_ir")
RewriteRule = needs.require_module("onnxscript.rewriter").pattern.RewriteRule

EPSILON = """g (float[3] x) => (float[3] y) <float eps = {1e-8}>
    { n = Abs(x) [guard] s = Add(n, eps) y = Div(x, s) }"""


class Edit(ir.passes.InPlacePass):
    """A pass that calls `edit(model)`."""

    def __init__(self, edit):
        self.edit = edit

    def call(self, model):
        self.edit(model)
        return ir.passes.PassResult(model, True)


def rename_first_node(model):
    model.graph.node(0).name = f"{model.graph.node(0).name}x"


def replace_relu(model):
    for node in model.graph:
        node.op_type = "Abs" if node.op_type == "Relu" else node.op_type


def drop_epsilon(op, x):
    return x + 1e-8


def forward_operand(op, x):
    return op.Identity(x)


def drop_relu(op, x):
    return op.Neg(x)


def raise_error(op, x):
    raise ZeroDivisionError("injected")


def add_invalid_attribute(op, x):
    return op.Neg(x, unknown=1)


def _match_negated_relu(op, x):
    return op.Neg(op.Relu(x))


# A rule is named after its variable if that ends in `_rule`, and otherwise after its replacement.
drop_epsilon_rule = RewriteRule(drop_epsilon, forward_operand)
multiply_by_one_rule = RewriteRule(lambda op, x: x * 1, forward_operand)
DROP_RELU = RewriteRule(_match_negated_relu, drop_relu)
RAISE_ERROR = RewriteRule(_match_negated_relu, raise_error)
BREAK_MODEL = RewriteRule(_match_negated_relu, add_invalid_attribute)
