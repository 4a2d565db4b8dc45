"""Tools that turn one `ModelProto` or file into another, such as onnxoptimizer or a quantizer."""

from typing import NamedTuple


class PassList(NamedTuple):
    """The arguments of a call of `onnxoptimizer.optimize`."""

    passes: tuple[str, ...]
    fixed_point: bool
