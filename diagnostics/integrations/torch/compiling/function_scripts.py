"""Copies the user's functions and classes, and the arguments of calls, into a reproducer script."""

import ast
import inspect
import io
import linecache
import pickle
import sys
import textwrap
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import torch

from diagnostics.checking import CheckSkippedError
from diagnostics.instrumentation import is_user_file
from diagnostics.integrations.torch.compiling.reproducers import SourceBuilder
from diagnostics.integrations.torch.references import get_closure_variables, is_user_class

LITERAL_TYPES = (bool, int, float, complex, str, type(None), torch.dtype)

_LOAD_PICKLE = """\
def load_pickle(name):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, definition_name):
            return globals()[definition_name]

    with open(DIRECTORY / name, "rb") as file:
        return Unpickler(file).load()"""


class UserSourceBuilder(SourceBuilder):
    """Also collects the source of the user's definitions, with the global names that they use.

    Each method raises `CheckSkippedError` for a definition that a script cannot contain.
    """

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[object, str] = {}

    def add_code(self, code: CodeType, namespace: Mapping[str, Any], is_entry: bool) -> str:
        """Add the function with `code`, whose free names are in `namespace`. Return its name.

        The decorators of the entry function are omitted, because Dynamo runs inside them.
        """
        if code not in self._names:
            node = _find_definition(code)
            if isinstance(node, ast.Lambda):
                name = self._names[code] = f"lambda_{len(self._names)}"
                prefix = f"{name} = "
            elif is_entry or not node.decorator_list:
                self._names[code], prefix, node.decorator_list = node.name, "", []
            else:
                raise CheckSkippedError(f"it would need the decorators of '{node.name}'")
            self._add_dependencies(node, namespace)
            self.definitions.append(prefix + ast.unparse(node))
        return self._names[code]

    def add_definition(self, value: FunctionType | type, is_entry: bool = False) -> str:
        """Add the user's function or class `value`, and return its name in the script."""
        if isinstance(value, FunctionType):
            namespace = value.__globals__ | get_closure_variables(value)
            return self.add_code(value.__code__, namespace, is_entry)
        if value not in self._names:
            self._names[value] = value.__name__
            try:
                [node] = ast.parse(textwrap.dedent(inspect.getsource(value))).body
            except OSError, TypeError, SyntaxError:
                raise _create_missing_source_error(value.__name__) from None
            self._add_dependencies(node, vars(sys.modules[value.__module__]))
            self.definitions.append(ast.unparse(node))
        return self._names[value]

    def serialize(self, value: object) -> bytes:
        """Return a pickle for the script's `load_pickle`. This runs the user's `__getstate__`."""
        add_definition = self.add_definition

        class Pickler(pickle.Pickler):
            @override
            def persistent_id(self, obj: Any) -> str | None:
                return add_definition(obj) if is_user_definition(obj) else None

        self.imports.add("import pickle")
        self.definitions.append(_LOAD_PICKLE)
        Pickler(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()

    def _add_dependencies(self, definition: ast.AST, namespace: Mapping[str, Any]) -> None:
        for name in sorted(_get_free_names(definition) & namespace.keys()):
            if is_user_definition(value := namespace[name]):
                if (script_name := self.add_definition(value)) != name:
                    self.definitions.append(f"{name} = {script_name}")
            elif isinstance(value, (ModuleType, type, *LITERAL_TYPES)) or inspect.isroutine(value):
                self.add_global(name, value)
            else:
                type_name = type(value).__name__
                raise CheckSkippedError(f"it would need the variable '{name}', a {type_name}")


def is_user_definition(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_user_file(value.__code__.co_filename)
    return isinstance(value, type) and is_user_class(value)


def _get_free_names(definition: ast.AST) -> set[str]:
    """Return the names that `definition` reads, and does not bind as a local or a parameter."""
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return {node.id for node in names} - (bound - declared)


def _find_definition(code: CodeType) -> ast.FunctionDef | ast.Lambda:
    """Parse the file of `code`, and return the only definition that starts on its first line."""

    def is_match(node: ast.FunctionDef | ast.Lambda) -> bool:
        first_node = next(iter(getattr(node, "decorator_list", ())), node)
        name = getattr(node, "name", "<lambda>")
        return (name, first_node.lineno) == (code.co_name, code.co_firstlineno)

    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
        [definition] = filter(is_match, functions)
    except SyntaxError, ValueError:
        raise _create_missing_source_error(code.co_name) from None
    return definition


def _create_missing_source_error(name: str) -> CheckSkippedError:
    return CheckSkippedError(f"the source code of '{name}' was not found")
