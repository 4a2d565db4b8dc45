"""The check settings of `record_onnx` and `record_torch`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from diagnostics.checking.inputs import InputFiles
from diagnostics.checking.sampling import CheckCalls

type Verify = bool | Callable[[Any], object]
# Arrays by name, or several such sets.
type InputSets = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


DEFAULT_MIN_COSINE = 0.9


class CheckSettings(NamedTuple):
    verify: Verify = False
    check_outputs: bool = False
    inputs: Sequence[Mapping[str, Any]] = ()
    check_calls: CheckCalls | None = None
    min_cosine: float | None = None
    generate_inputs: bool | None = None
    """In the settings of one block, None leaves the choice to the blocks around it."""

    def get_check_calls(self) -> CheckCalls:
        return self.check_calls or "sampled"

    def get_min_cosine(self) -> float:
        return DEFAULT_MIN_COSINE if self.min_cosine is None else self.min_cosine

    def may_generate_inputs(self) -> bool:
        return self.generate_inputs is not False


class RunDefaults:
    """The options of `diagnostics run`, which apply to every block that does not override them."""

    settings = CheckSettings()


def create_settings(
    caller: str,
    verify: Verify,
    check_outputs: bool,
    inputs: InputSets,
    check_calls: CheckCalls | None = None,
    min_cosine: float | None = None,
    generate_inputs: bool | None = None,
) -> CheckSettings:
    """Validate the arguments of the public function `caller`. Raises `TypeError`, `ValueError`."""
    sets = [inputs] if isinstance(inputs, Mapping) else () if inputs is None else inputs
    if not _are_input_sets(sets):
        raise TypeError(
            f"{caller}: inputs: expected a dict of arrays by name, or a list of such dicts, "
            f"got {type(inputs).__name__}"
        )
    if check_calls not in (None, *(modes := get_args(CheckCalls.__value__))):
        raise ValueError(f"{caller}: check_calls: expected one of {modes}, got {check_calls!r}")
    if min_cosine is not None and not -1 <= min_cosine <= 1:
        raise ValueError(f"{caller}: min_cosine: expected -1 to 1, got {min_cosine!r}")
    verify = verify if callable(verify) else bool(verify)
    return CheckSettings(
        verify, bool(check_outputs), sets, check_calls, min_cosine, generate_inputs
    )


def merge_settings(blocks: Sequence[CheckSettings]) -> CheckSettings:
    """Merge the settings of nested `blocks`, outermost first. The innermost explicit one wins."""
    merged = RunDefaults.settings
    for block in blocks:
        merged = CheckSettings._make(
            outer if inner is default or (default == () and not inner) else inner
            for outer, inner, default in zip(merged, block, CheckSettings(), strict=True)
        )
    return merged


def _are_input_sets(value: object) -> bool:
    if isinstance(value, InputFiles):
        return True
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)
