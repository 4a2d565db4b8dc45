"""Builds the source of reproducer scripts, which need only torch."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import fx

from diagnostics.checking import ScriptPart
from diagnostics.integrations.torch.eager.thread_modes import ThreadModes

RESULT_LABEL = "the result"
INPUTS_NAME = "inputs.pt"
LOAD_INPUTS = f'torch.load(DIRECTORY / "{INPUTS_NAME}", weights_only=True)'


def format_modes(modes: ThreadModes) -> str:
    """Return the items of a `with` statement that applies `modes`."""
    items = [f"torch.set_grad_enabled({modes.is_grad_enabled})"]
    if modes.is_inference:
        items = ["torch.inference_mode()"]
    for device, (is_enabled, dtype) in modes.autocast.items():
        items += [f"torch.autocast({device!r}, {dtype})"] * is_enabled
    return ", ".join(items)


class SourceBuilder:
    """Collects the imports and definitions of a script, and the tensors that its graphs hold."""

    def __init__(self) -> None:
        self.imports = {"import torch", "import torch._dynamo"}
        self.definitions: list[str] = []
        self.constants: dict[str, torch.Tensor] = {}

    def create_part(self, body: str) -> ScriptPart:
        return ScriptPart(body, sorted(self.imports), self.definitions)

    def add_module_source(self, module: ModuleType) -> None:
        """Copy the imports and definitions of `module`."""
        text = inspect.getsource(module)
        for statement in ast.parse(text).body[1:]:
            segment = ast.get_source_segment(text, statement) or ""
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imports.add(segment)
            else:
                self.definitions.append(segment)

    def add_class(self, name: str, module: fx.GraphModule) -> None:
        """Add a class `name` whose `forward` is the graph of `module`."""
        for node in module.graph.nodes:
            node.type = None
        code = module.graph.python_code("self")
        used_names = {
            node.id for node in ast.walk(ast.parse(code.src)) if isinstance(node, ast.Name)
        }
        for global_name in sorted(used_names & code.globals.keys()):
            self.add_global(global_name, code.globals[global_name])
        lines = [f"class {name}(torch.nn.Module):"]
        if assignments := list(self._format_attributes(name, module)):
            lines += ["    def __init__(self):", "        super().__init__()"]
            lines += [*(f"        {assignment}" for assignment in assignments), ""]
        # FX frees each value after its last use, which only distracts a reader.
        forward = [line.partition(";  ")[0] for line in code.src.strip().splitlines()]
        self.definitions.append("\n".join(lines + [f"    {line}" for line in forward]))

    def add_global(self, name: str, value: Any) -> None:
        """Bind `name` to `value`, which is a module, an importable callable or a constant."""
        if isinstance(value, ModuleType):
            statement = f"import {value.__name__}"
        elif callable(value):
            statement = f"from {value.__module__} import {value.__name__}"
        else:
            literal = f"float('{value}')" if isinstance(value, float) else repr(value)
            self.definitions.append(f"{name} = {literal}")
            return
        self.imports.add(statement if value.__name__ == name else f"{statement} as {name}")

    def _format_attributes(self, class_name: str, module: fx.GraphModule) -> Iterator[str]:
        """Yield an assignment for each subgraph and tensor attribute of `module`."""
        nodes = module.graph.find_nodes(op="get_attr")
        for target in dict.fromkeys(node.target for node in nodes):
            value, name = getattr(module, target), f"{class_name}_{target}"
            if isinstance(value, fx.GraphModule):
                self.add_class(name, value)
                yield f"self.{target} = {name}()"
            else:
                self.constants[name] = value
                yield f'self.{target} = {LOAD_INPUTS}["constants"][{name!r}]'


def format_run_function(lines: Sequence[str], parameter: str = "function") -> str:
    return f"def run({parameter}):\n" + textwrap.indent("\n".join(lines), "    ")
