"""An FX graph as the IR of a pass: its text, its verifier and its check of outputs."""

import re
from collections.abc import Sequence
from typing import Any

from diagnostics.checking import CheckSettings
from diagnostics.instrumentation import (
    Hook,
    IrPrinter,
    Verifier,
    create_text_reproducer_hook,
    find_mentioned_line,
)

# One changed node would change the count in the line of each of its inputs.
_USER_COUNT = re.compile(r" ?\[num_users=\d+\]")
_NODE_NAME = re.compile(r"\bNode '?(\w+)")


class GraphSubject:
    """Holds `module`: the input of a pass, and after `set_result` its output."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def create_hooks(self, settings: CheckSettings, stores_input: bool = True) -> list[Hook]:
        """Return the hooks for `settings`. With `stores_input`, one stores the input's text."""
        if not _is_graph_module(self.module):
            return []
        hooks: list[Hook] = [Verifier(self._lint)] if settings.verify else []
        if settings.check_outputs:
            from diagnostics.integrations.torch.fx_checks import PassCheck

            hooks.append(PassCheck(lambda: self.module, settings))
        hooks.append(IrPrinter(self._format_graphs, _find_node_line))
        return [*hooks, create_text_reproducer_hook(self._format_graphs)] if stores_input else hooks

    def set_result(self, result: Any, raised: object) -> None:
        """Take the output from `result`: a module, or an object with a `graph_module`.

        Any other `result` means that the pass worked in place.
        """
        module = result if _is_graph_module(result) else getattr(result, "graph_module", None)
        if _is_graph_module(module):
            self.module = module

    def _format_graphs(self) -> str:
        lines = []
        for name, module in self.module.named_modules():
            if _is_graph_module(module):
                lines.append(f"graph {name}".rstrip() + ":")
                lines += [f"  {_format_node(node)}" for node in module.graph.nodes]
        return "\n".join(lines) + "\n"

    def _lint(self) -> None:
        for module in self.module.modules():
            if _is_graph_module(module):
                module.graph.lint()


def _is_graph_module(module: object) -> bool:
    from torch.fx import GraphModule

    return isinstance(module, GraphModule)


def _format_node(node: Any) -> str:
    return _USER_COUNT.sub("", node.format_node(), 1).replace(" : =", " =", 1).replace("\n", " ")


def _find_node_line(lines: Sequence[str], message: str) -> int | None:
    """Return the 1-based index of the line that defines the node that `message` names."""
    prefixes = tuple(f"  %{name} " for name in _NODE_NAME.findall(message))
    indexes = (index for index, line in enumerate(lines, 1) if line.startswith(prefixes))
    return next(indexes, None) or find_mentioned_line(lines, message)
