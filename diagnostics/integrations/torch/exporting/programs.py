"""The torch programs of an export: the user's module, and the graph of an `ExportedProgram`.

Both take a `Call`, and return the flattened result as a tuple. They refer to the module and
the `ExportedProgram` weakly, so that only `retention` decides how long weights stay alive.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, override

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.overrides import TorchFunctionMode

from diagnostics import Location
from diagnostics.checking import (
    CheckSkippedError,
    Mismatch,
    Program,
    ProgramError,
    RandomState,
    ScriptPart,
    TracedValue,
    compare,
    preserve_random_state,
    take_snapshot,
)
from diagnostics.instrumentation import reraise_interruption, summarize_exception, suspend_recording
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.interpreter import (
    GraphInterpreter,
    NodeObserver,
    NodeTracer,
    get_operator_name,
)
from diagnostics.integrations.torch.eager.modules import (
    clone_dense_tensors,
    get_module_tensors,
    replace_tensors,
)
from diagnostics.integrations.torch.eager.program import EagerProgram, Mode
from diagnostics.integrations.torch.eager.tensors import Converter
from diagnostics.integrations.torch.eager.thread_modes import ThreadModes
from diagnostics.integrations.torch.eager.user_code import calls_user_code
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher, hash_attributes
from diagnostics.integrations.torch.locations import get_node_frames

type TorchProgram = ModuleProgram | ExportedGraphProgram
type WeightHashes = Mapping[str, Hashable]

_ASSERTIONS = frozenset({"_assert_scalar", "_assert_tensor_metadata"})
_LEAF_TYPES = (torch.Tensor, int, float, complex, str)


class Call(NamedTuple):
    """The inputs of a torch program."""

    leaves: Sequence[Any]
    """The flattened `(args, kwargs)`."""
    state: Mapping[str, torch.Tensor] = {}
    """Replaces the program's own parameters and buffers, by qualified name."""
    symbolic_results: Sequence[Any] = ()
    """The result of each call of a symbolic ONNX operator, for which torch returns only zeros."""


class InputsRejectedError(CheckSkippedError):
    """The module itself raises on these inputs, so its export need not handle them."""


class GraphError(ProgramError):
    """A node of an exported graph has raised."""

    frames: Sequence[Location] = ()

    @override
    def __str__(self) -> str:
        return f"the exported graph {self.symptom}"


class ModuleProgram(ForkedProgram[Call]):
    """The user's `module`, or a scripted function, in its current training modes.

    `input_spec` is the pytree spec of `(args, kwargs)`, and `example_leaves` are its leaves.
    """

    def __init__(self, module: Any, input_spec: Any, example_leaves: Sequence[Any]) -> None:
        tensors = *get_module_tensors(module).values(), *example_leaves
        self.get_module = _create_reference(module, "the module")
        super().__init__(_EagerModule(self.get_module, input_spec), "the module", tensors)
        self._attributes_hash = 0

    def isolate(self) -> Program[Call, Any]:
        """Return the program to run, which is `self` because it already forks."""
        return self

    def record_attributes(self) -> None:
        """Store the hash of the attributes. Call this after the export, since tracing may change
        them.
        """
        self._attributes_hash = hash_attributes(self.get_module())

    def get_weights(self) -> dict[str, torch.Tensor]:
        return get_named_weights(self.get_module())

    def require_unchanged(self, weight_hashes: WeightHashes, hasher: WeightHasher) -> None:
        """Raise `CheckSkippedError` if an attribute or a weight in `weight_hashes` changed."""
        is_changed = hash_attributes(self.get_module()) != self._attributes_hash
        if is_changed or not _has_weights(self.get_weights(), weight_hashes, hasher):
            raise CheckSkippedError("the module has changed since it was exported")

    def is_repeatable(self, call: Call) -> bool:
        """Return whether two calls in one process agree, which a Python counter would prevent."""

        def compare_calls() -> bool:
            first = take_snapshot(self.program.run(call))
            return not isinstance(compare(first, self.program.run(call)), Mismatch)

        return self.run_in_child(compare_calls)


class _EagerModule(EagerProgram[Call]):
    """Runs the module. That modifies it and torch's settings, so it needs a forked child."""

    subject = "the module"

    def __init__(self, get_module: Callable[[], Any], input_spec: Any) -> None:
        self._get_module = get_module
        self._input_spec = input_spec
        self._training_flags = [
            submodule.training for submodule in _get_submodules_with_mode(get_module())
        ]
        self._modes = ThreadModes.capture()
        self._default_dtype = torch.get_default_dtype()

    @override
    def evaluate(self, inputs: Call, convert: Converter | None, mode: Mode) -> Any:
        module = self._get_module()
        flags = zip(_get_submodules_with_mode(module), self._training_flags, strict=True)
        for submodule, is_training in flags:
            submodule.training = is_training
        torch.set_default_dtype(self._default_dtype)
        # This fast path puts zeros at padded positions, and tracing never takes it.
        torch.backends.mha.set_fastpath_enabled(False)
        state = get_module_tensors(module) | dict(inputs.state)
        shared = {
            name: tensor.requires_grad_(False)
            for name, tensor in state.items()
            if convert is None and isinstance(tensor, torch.nn.Parameter)
        }
        random_state = RandomState()
        try:
            with self._modes.apply():
                state, leaves = clone_inputs(state, shared, inputs.leaves, convert)
                args, kwargs = _compat.unflatten(leaves, self._input_spec)
                with replace_tensors(module, state), _create_symbolic_mode(inputs), mode:
                    result = module(*args, **kwargs)
        except CheckSkippedError:
            raise
        except Exception as error:
            raise InputsRejectedError(
                f"the module itself raises {summarize_exception(error)}"
            ) from None
        if random_state.has_changed():
            raise CheckSkippedError("the module draws random numbers")
        return flatten_outputs(result)


class ExportedGraphProgram(EagerProgram[Call]):
    """The graph of `exported`, without its assertions about sizes, which an ONNX model lacks."""

    subject = "the exported graph"

    def __init__(self, exported: ExportedProgram) -> None:
        self._get_exported = _create_reference(exported, "the exported program")
        self._structure_hash = self._hash_structure()
        self._forked: ForkedProgram[Call] | None = None
        if calls_user_code(exported.graph_module):
            examples = (
                node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")
            )
            self._forked = ForkedProgram(self, self.subject, examples)
        self._modes = ThreadModes.capture()

    @property
    def exported(self) -> ExportedProgram:
        return self._get_exported()

    @property
    def may_write_weights(self) -> bool:
        """Whether a run of the graph may modify a parameter or a buffer."""
        signature = self.exported.graph_signature
        if signature.buffers_to_mutate or signature.parameters_to_mutate:
            return True
        inputs = zip(self.exported.graph.nodes, signature.input_specs, strict=False)
        return any(
            _may_write(user)
            for node, spec in inputs
            if spec.kind is not InputKind.USER_INPUT
            for user in node.users
        )

    def isolate(self) -> Program[Call, Any]:
        """Return the program to run, which forks if the graph has a custom operator."""
        return self._forked or self

    def get_weights(self) -> dict[str, torch.Tensor]:
        return {**dict(self.exported.named_parameters()), **dict(self.exported.named_buffers())}

    def get_tensors(self) -> list[object]:
        """Return the weights, constants and example inputs that the program keeps alive."""
        examples, _ = _compat.flatten_example_inputs(self.exported)
        return [*self.get_weights().values(), *self.exported.constants.values(), *examples]

    def require_unchanged(self, weight_hashes: WeightHashes, hasher: WeightHasher) -> None:
        """Raise `CheckSkippedError` if the graph or a weight in `weight_hashes` changed."""
        is_changed = self._hash_structure() != self._structure_hash
        if is_changed or not _has_weights(self.get_weights(), weight_hashes, hasher):
            raise CheckSkippedError("the exported program has changed since it was created")

    @override
    def run(self, inputs: Call) -> Any:
        """Run the graph. A `GraphError` is a mismatch only if the example inputs do not raise."""
        try:
            return super().run(inputs)
        except GraphError as error:
            if self.exported.example_inputs is not None:
                try:
                    super().run(Call(_compat.flatten_example_inputs(self.exported)[0]))
                except GraphError:
                    raise CheckSkippedError(str(error)) from None
            raise

    @override
    def evaluate(
        self,
        inputs: Call,
        convert: Converter | None,
        mode: Mode,
        observe: NodeObserver | None = None,
    ) -> Any:
        signature = self.exported.graph_signature
        arguments = self._create_arguments(inputs, convert)
        interpreter = _UnguardedInterpreter(self.exported.graph_module, observe=observe)
        with self._modes.apply(), preserve_random_state() as random_state:
            with suspend_recording(), torch.no_grad(), _create_symbolic_mode(inputs), mode:
                results = interpreter.run_flat(arguments)
            if random_state.has_changed():
                raise CheckSkippedError("the exported graph draws random numbers")
        pairs = zip(results, signature.output_specs, strict=True)
        return flatten_outputs(
            [value for value, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
        )

    @override
    def trace_values(self, inputs: Call) -> list[TracedValue]:
        tracer = NodeTracer()
        with contextlib.suppress(GraphError):
            self.evaluate(inputs, None, contextlib.nullcontext(), tracer)
        return tracer.values

    @override
    def write_script(self, directory: Path, inputs: Call, role: str) -> ScriptPart | None:
        try:
            torch.export.save(self.exported, directory / f"{role}.pt2")
            torch.save(self._create_arguments(inputs, None), directory / f"{role}_inputs.pt")
        except Exception as error:  # Serialization raises whatever the graph's objects do.
            reraise_interruption(error)
            return None
        if inputs.symbolic_results:  # In a script, torch would return zeros for them.
            return None
        specs = enumerate(self.exported.graph_signature.output_specs)
        indexes = [index for index, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        return ScriptPart(
            f'program = torch.export.load(DIRECTORY / "{role}.pt2")\n'
            f'inputs = torch.load(DIRECTORY / "{role}_inputs.pt", weights_only=False)\n'
            "with torch.no_grad():\n"
            "    results = program.graph_module(*inputs)\n"
            f"return [results[index] for index in {indexes}]",
            ["import torch"],
        )

    def _hash_structure(self) -> int:
        """Return a hash of the nodes and of the constants that are not buffers."""
        exported = self.exported
        buffers = exported.graph_signature.buffers
        constants = {
            name: constant for name, constant in exported.constants.items() if name not in buffers
        }
        constant_hashes = WeightHasher().hash_weights(constants).values()
        nodes = iter_nodes(exported.graph_module)
        operations = ((node.target, str(node.args), str(node.kwargs)) for node in nodes)
        return hash((*operations, *constant_hashes))

    def _create_arguments(self, inputs: Call, convert: Converter | None) -> list[Any]:
        """Return a value for each placeholder. Weights are copied only if a node may write them."""
        exported = self.exported
        specs = exported.graph_signature.input_specs
        values = {**exported.state_dict, **exported.constants, **inputs.state}
        state = {spec.target: values[spec.target] for spec in specs if spec.target is not None}
        shared = {
            spec.target: state[spec.target].detach()
            for node, spec in zip(exported.graph.nodes, specs, strict=False)
            if convert is None and spec.kind is InputKind.PARAMETER and spec.target is not None
            if not any(map(_may_write, node.users))
        }
        state, leaves = clone_inputs(state, shared, inputs.leaves, convert)
        remaining_leaves = iter(leaves)
        return [
            next(remaining_leaves)
            if spec.kind is InputKind.USER_INPUT
            else torch.empty(0)  # An effect token.
            if spec.target is None
            else state[spec.target]
            for spec in specs
        ]


class _UnguardedInterpreter(GraphInterpreter):
    """Skips assertions about sizes, and converts the exception of a node into a `GraphError`."""

    @override
    def run_node(self, n: torch.fx.Node) -> Any:
        try:
            return None if get_operator_name(n) in _ASSERTIONS else super().run_node(n)
        except CheckSkippedError, MemoryError, torch.OutOfMemoryError:
            raise
        except Exception as cause:
            reraise_interruption(cause)
            error = GraphError(
                f"raises {summarize_exception(cause)}", signature=type(cause).__name__
            )
            error.frames = get_node_frames(n)
            raise error from None


class _SymbolicSubstitution(TorchFunctionMode):
    """Returns the next of `results` for each call of a symbolic ONNX operator."""

    def __init__(self, results: Sequence[Any]) -> None:
        super().__init__()
        self._results = iter(results)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _compat.is_symbolic_operator(func):
            return func(*args, **(kwargs or {}))
        if (result := next(self._results, None)) is None:
            raise CheckSkippedError("the module calls a symbolic operator that its export lacks")
        return _compat.map_leaves(torch.clone, result)


def flatten_outputs(result: object) -> tuple[Any, ...]:
    """Return the leaves of `result`, with None for each that no exported graph can return."""
    leaves = _compat.get_leaves(result)
    return tuple(leaf if isinstance(leaf, _LEAF_TYPES) else None for leaf in leaves)


def iter_nodes(module: torch.nn.Module) -> Iterator[torch.fx.Node]:
    """Yield the nodes of `module` and of its nested graph modules."""
    for submodule in module.modules():
        if isinstance(submodule, torch.fx.GraphModule):
            yield from submodule.graph.nodes


def get_user_inputs(exported: ExportedProgram) -> list[tuple[torch.fx.Node, InputSpec]]:
    """Return the placeholder and the specification of each leaf of the arguments."""
    pairs = zip(exported.graph.nodes, exported.graph_signature.input_specs, strict=False)
    return [(node, spec) for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def get_named_weights(module: object) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers of `module`, under every name that each has."""
    if not isinstance(module, torch.nn.Module):
        return {}
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def _get_submodules_with_mode(module: object) -> list[torch.nn.Module]:
    """Return the submodules that have a `training` flag, which a frozen scripted module lacks."""
    submodules = module.modules() if isinstance(module, torch.nn.Module) else ()
    return [submodule for submodule in submodules if hasattr(submodule, "training")]


def _create_reference[T](value: T, subject: str) -> Callable[[], T]:
    """Return a function that returns `value`, or raises `CheckSkippedError` once it is deleted."""
    try:
        reference = weakref.ref(value)
    except TypeError:  # A scripted function, which has no weights.
        return lambda: value

    def dereference() -> T:
        if (referent := reference()) is None:
            raise CheckSkippedError(f"{subject} has been deleted")
        return referent

    return dereference


def _has_weights(
    weights: Mapping[str, torch.Tensor], weight_hashes: WeightHashes, hasher: WeightHasher
) -> bool:
    """Return whether each of `weights` that is named in `weight_hashes` has that hash."""
    names = weights.keys() & weight_hashes.keys()
    return all(hasher.hash_tensor(weights[name]) == weight_hashes[name] for name in names)


def _create_symbolic_mode(inputs: Call) -> Mode:
    results = inputs.symbolic_results
    return _SymbolicSubstitution(results) if results else contextlib.nullcontext()


def clone_inputs(
    state: Mapping[str, Any],
    shared: Mapping[str, Any],
    leaves: Sequence[Any],
    convert: Converter | None,
) -> tuple[dict[str, Any], list[Any]]:
    """Return copies of `state` and `leaves`. The entries of `shared` are used without a copy."""
    names = [name for name in state if name not in shared]
    copies = clone_dense_tensors([*(state[name] for name in names), *leaves], convert)
    return dict(zip(names, copies, strict=False)) | dict(shared), copies[len(names) :]


def _may_write(node: torch.fx.Node) -> bool:
    """Return whether `node` may modify its input, also through a view.

    A node without a schema, such as one that calls a subgraph, is assumed to.
    """
    if (schema := _compat.get_schema(node.target)) is None:
        return node.op != "output"
    is_view = any(result.alias_info for result in schema.returns)
    return bool(schema.is_mutable) or (is_view and any(map(_may_write, node.users)))
