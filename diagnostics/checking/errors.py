"""The exceptions with which a program says why it has no outputs."""


class CheckSkippedError(Exception):
    """There are no outputs to compare, and the program is not at fault.

    The message is a clause, such as "the model has the random operator Bernoulli".
    """


class ProgramError(CheckSkippedError):
    """The program itself failed. That is a mismatch if its source ran on the same inputs.

    `symptom` is a clause that can follow "the program now", such as "raises KeyError: 'x'".
    `signature` is text that a reproducer prints if it fails in the same way, and `details` is the
    full text of the failure.
    """

    def __init__(self, symptom: str, *, signature: str = "", details: str = "") -> None:
        super().__init__(symptom)
        self.symptom = symptom
        self.signature = signature or symptom
        self.details = details


class NoReferenceError(CheckSkippedError):
    """The program cannot run in higher precision.

    `has_narrow_floats` is whether it was seen to compute anything in 16 bits or fewer.
    """

    def __init__(self, reason: str, *, has_narrow_floats: bool = False) -> None:
        super().__init__(reason)
        self.has_narrow_floats = has_narrow_floats


class InsufficientMemoryError(CheckSkippedError):
    """The host cannot spare the memory that a step of the check needs."""
