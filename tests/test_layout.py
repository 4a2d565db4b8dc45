"""Imports run one way, and importing the package stays light."""

import ast
import collections
import graphlib
import hashlib
import inspect
import re
import subprocess
import sys

import diagnostics
from diagnostics import code_flags
from tests.support.needs import ROOT

LAYERS = {
    "code_flags": -1,
    "credentials": 0,
    "interruptions": 0,
    "templates": 0,
    "sarif": 1,
    "render": 2,
    "rules": 2,
    "core": 3,
    "storage": 4,
    "checking": 5,
    "pass_block": 6,
    "context": 7,
    "expectations": 7,
    "current": 8,
    "workers": 8,
    "counters": 8,
    "testing": 9,
    "instrumentation": 10,
    "integrations": 11,
    "runner": 12,
    "cli": 13,
    "__main__": 14,
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "diagnostics").rglob("*.py")
}


PUBLIC_API_MODULES = ("diagnostics.integrations.opentelemetry",)
ADAPTERS = [
    module for module in MODULES if re.match(r"diagnostics\.integrations\.(onnx|torch)\b", module)
]


def iter_runtime_nodes(tree):
    """Yield every node of `tree` that is not under `if TYPE_CHECKING`."""
    yield tree
    is_for_types = (
        isinstance(tree, ast.If) and ast.unparse(tree.test).lstrip("_") == "TYPE_CHECKING"
    )
    for node in tree.orelse if is_for_types else ast.iter_child_nodes(tree):
        yield from iter_runtime_nodes(node)


def get_imports(module, iter_nodes=iter_runtime_nodes):
    """Return the modules of this package that `module` imports, inside functions too."""
    imports = set()
    for node in iter_nodes(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in MODULES else node.module for name in names}
    return imports & MODULES.keys()


def test_each_layer_imports_only_from_lower_layers_even_for_type_checking():
    for module in MODULES.keys() - {"diagnostics"}:
        for imported in get_imports(module, ast.walk) - {"diagnostics"}:
            layer, imported_layer = module.split(".")[1], imported.split(".")[1]
            assert layer == imported_layer or LAYERS[imported_layer] < LAYERS[layer], (
                f"{module} imports {imported}"
            )


def test_import_graph_has_no_cycle():
    graph = {module: get_imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_sibling_packages_have_no_cycle_even_for_type_checking():
    graph = collections.defaultdict(set)
    for module, path in MODULES.items():
        for imported in get_imports(module, ast.walk):
            pairs = zip(path.parent.parts, MODULES[imported].parent.parts, strict=False)
            for depth, (importer_name, imported_name) in enumerate(pairs):
                if importer_name != imported_name:
                    prefix = path.parts[:depth]
                    graph[*prefix, importer_name].add((*prefix, imported_name))
                    break
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_builtin_observers_use_only_the_public_api():
    assert {m for m in MODULES if "diagnostics" in get_imports(m)} <= {
        *PUBLIC_API_MODULES,
        *ADAPTERS,
    }
    for module in PUBLIC_API_MODULES:
        assert get_imports(module) == {"diagnostics", "diagnostics.credentials"}
        for node in iter_runtime_nodes(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == "diagnostics":
                assert {alias.name for alias in node.names} <= set(diagnostics.__all__)
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) in ("self", "sys"), ast.unparse(node)


def test_adapters_import_only_the_exported_interfaces():
    interfaces = {"diagnostics", "diagnostics.checking", "diagnostics.instrumentation"}
    interfaces.add("diagnostics.counters")
    for module in ADAPTERS:
        for imported in get_imports(module) - interfaces:
            assert imported.startswith("diagnostics.integrations"), f"{module} imports {imported}"


def test_import_loads_no_module_that_recording_does_not_need():
    code = "import sys, diagnostics; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    third_party = {"sarif_om", "jsonschema", "jsonschema_rs", "rich", "jinja2", "yaml"}
    deferred = {f"diagnostics.{name}" for name in ("cli", "render", "integrations", "sarif")}
    lazy = {"inspect", "json"} if sys.version_info >= (3, 15) else set()
    assert loaded & (third_party | deferred | lazy) == set()


def test_oasis_schema_is_unmodified():
    digest = hashlib.sha256((ROOT / "schemas/sarif-2.1.0.json").read_bytes()).hexdigest()
    assert digest in (ROOT / "schemas/README.md").read_text(encoding="utf-8")


def test_code_flags_are_those_of_inspect():
    flags = {name: value for name, value in vars(code_flags).items() if name.startswith("CO_")}
    assert flags == {name: getattr(inspect, name) for name in flags}
