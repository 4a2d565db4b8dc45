"""The result of a comparison as data: a match, a mismatch, or inconclusive."""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

type Array = NDArray[Any]


class Field(NamedTuple):
    """A path component that is written `.name`."""

    name: str


class Position(NamedTuple):
    """A path component that indexes an array, written `[0, 3]`."""

    indexes: tuple[int, ...]


# From the outputs to one value: keys, list indexes, `Field`s and at most one final `Position`.
type ValuePath = tuple[Any, ...]


class Aspect(enum.Enum):
    """What differs, which determines what `Mismatch.expected` and `Mismatch.actual` hold."""

    VALUE = enum.auto()
    """The two values."""
    TYPE = enum.auto()
    """The two values, which differ in type, shape or length."""
    KEYS = enum.auto()
    """Two lists of keys."""
    ORDER = enum.auto()
    """Two lists of the same keys."""
    EQUIVALENCE = enum.auto()
    """The two sets of outputs that the user's `same` rejected."""
    FAILURE = enum.auto()
    """`actual` is the `ProgramError` that the program raised."""


class Criterion(enum.Enum):
    """The rule by which floats were compared."""

    ERROR_RATIO = enum.auto()
    DTYPE_TOLERANCE = enum.auto()
    USER_TOLERANCE = enum.auto()
    COSINE = enum.auto()


class Violation(NamedTuple):
    """The elements of one array that are further from `reference` than `criterion` allows."""

    criterion: Criterion
    reference: Array
    """The values in higher precision for `ERROR_RATIO`, and otherwise the expected values."""
    region: Array
    """True for the elements that were measured: all, one channel or row, or one element."""
    error: float
    """The root mean square of `actual - reference` in `region`, or for `COSINE` the similarity."""
    tolerance: float
    """The largest `error` that passes, or for `COSINE` the smallest."""
    scope: str
    """Describes `region`, such as "index 3 of axis 1"."""
    scale: float = 0.0
    """The root mean square of `reference` in `region`."""


class Similarity(NamedTuple):
    """How close the outputs of a lossy stage are to those of its source."""

    cosine: float
    """The lowest cosine similarity of any output row."""
    top1_agreement: float | None = None
    """The fraction of rows whose largest element has the same index."""


class Mismatch(NamedTuple):
    """The worst difference between two sets of outputs."""

    aspect: Aspect
    path: ValuePath = ()
    expected: Any = None
    actual: Any = None
    absolute_error: float | None = None
    """The distance between `expected` and `actual`, if both are finite numbers."""
    mismatch_count: int = 1
    element_count: int = 1
    sample_index: int = 0
    """The index of the inputs that showed it."""
    violation: Violation | None = None
    tolerance: float | None = None
    """That of a Python float, which has no `violation`."""
    relative_error: float | None = None
    """That of the array as a whole."""
    similarity: Similarity | None = None

    @property
    def severity(self) -> float:
        """A NaN, a wrong shape or wrong text outranks any distance between numbers."""
        return math.inf if self.absolute_error is None else self.absolute_error


class Match(NamedTuple):
    """What was compared, and how sensitive the comparison was."""

    output_count: int = 1
    sample_count: int = 1
    max_difference: float | None = 0.0
    """The largest absolute difference; None if the user's `same` compared the outputs."""
    error: float | None = 0.0
    """The largest relative error of any output."""
    threshold: float | None = 0.0
    """The smallest relative error that would have been reported in the least sensitive output."""
    non_finite: frozenset[ValuePath] = frozenset()
    """The outputs that have no finite value, and so match whatever the program does."""
    unresolved: frozenset[ValuePath] = frozenset()
    """The outputs whose own rounding error would hide an error above `MAX_THRESHOLD`."""
    similarity: Similarity | None = None

    @classmethod
    def combine(cls, matches: Sequence[Match]) -> Match:
        """Return a match with the largest difference, error and threshold among `matches`."""

        def get_max(values: list[float | None]) -> float | None:
            return max((value for value in values if value is not None), default=None)

        return Match(
            max_difference=get_max([match.max_difference for match in matches]),
            error=get_max([match.error for match in matches]),
            threshold=get_max([match.threshold for match in matches]),
        )


class Inconclusive(NamedTuple):
    reason: str
    """A clause, such as "the model has the random operator Bernoulli"."""


type Verdict = Match | Mismatch | Inconclusive

MAX_THRESHOLD = 0.25
