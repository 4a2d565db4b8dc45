"""The exceptions for a model that onnxruntime cannot load or run."""

import re

from diagnostics.checking import CheckSkippedError, ProgramError

_NODE_NAME = re.compile(r"node with name '(.+?)'|node\. Name:'(.+?)'|[Nn]ode ?[(:]([^\s()]+)")
# The status code, and the C++ file and signature that some messages have before their cause.
_PREAMBLE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\) (?:const )?")
_SIGNATURE_LENGTH = 40


class SessionError(CheckSkippedError):
    """onnxruntime raised `message` for a model that may be valid for another runtime."""

    def __init__(self, message: str, *, has_loaded: bool) -> None:
        self.cause = " ".join(_PREAMBLE.sub("", message).split()).rstrip(".")
        self.has_loaded = has_loaded
        self.verb = "run" if has_loaded else "load"
        self.is_unsupported = "NOT_IMPLEMENTED" in message
        self.node_name = parse_node_name(self.cause)
        super().__init__(f"onnxruntime cannot {self.verb} the model: {self.cause}")


class ModelError(SessionError, ProgramError):
    """The model is invalid, fails as it runs, or fails in a session that optimizes it."""

    def __init__(self, message: str, *, has_loaded: bool) -> None:
        super().__init__(message, has_loaded=has_loaded)
        self.symptom = f"fails: {self}"
        # The start of the message may hold the model's path.
        self.signature = message.strip()[-_SIGNATURE_LENGTH:]


def parse_node_name(message: str) -> str | None:
    """Return the name of the node that an error message of onnxruntime mentions."""
    match = _NODE_NAME.search(message)
    return match[match.lastindex or 0] if match else None
