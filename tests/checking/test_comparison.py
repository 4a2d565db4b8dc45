import collections
import dataclasses
import datetime
import decimal
import math
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics.checking import (
    CheckSkippedError,
    Match,
    Mismatch,
    NamedOutputs,
    Tolerance,
    compare,
    format_mismatch,
)
from tests.support import needs

np = needs.require_module("numpy")
RANDOM = np.random.default_rng(0).standard_normal((8, 64))


@dataclasses.dataclass
class Box:
    value: object


def describe_mismatch(before, after, **tolerance):
    with warnings.catch_warnings(action="error"):
        verdict = compare(before, after, Tolerance(**tolerance))
    return format_mismatch(verdict) if isinstance(verdict, Mismatch) else None


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (1.0, 1.0 + 1e-12, None),
        ([1.0, 1e-17], [1.0, -3e-17], None),
        ([1j, 1e-17j], [1j, 0j], None),
        (math.nan, math.nan, None),
        (decimal.Decimal("nan"), decimal.Decimal("nan"), None),
        ({"a": 1, "b": None}, {"b": None, "a": 1}, None),
        (Box((0.1 + 0.2) + 0.3), Box(0.1 + (0.2 + 0.3)), None),
        (1.0, 1.5, "output was 1.0 and is now 1.5 (off by 0.5)"),
        (3e-30, 0.0, "output was 3e-30 and is now 0.0 (off by 3e-30)"),
        (0.0, math.nan, "output was 0.0 and is now NaN"),
        (math.inf, -math.inf, "output was inf and is now -inf"),
        (10**20, 10**20 + 1, f"output was {10**20} and is now {10**20 + 1} (off by 1)"),
        (1, 1.0, "output was 1 (int) and is now 1.0 (float)"),
        (1, True, "output was 1 (int) and is now True (bool)"),
        ([1], (1,), "output was a list of 1 and is now a tuple of 1"),
        ({"a": 1}, {"b": 1}, "output was a dict of ['a'] and is now a dict of ['b']"),
        ({"y": [1, 2]}, {"y": [2, 9]}, "output['y'][1] was 2 and is now 9 (off by 7)"),
        (Box([1]), Box([2]), "output.value[0] was 1 and is now 2 (off by 1)"),
        ("abc", "abd", "output was 'abc' and is now 'abd' (from character 2)"),
        (b"\0\3", b"\0\4", "output was 0x0003 and is now 0x0004 (from byte 1)"),
        (
            datetime.date(2020, 2, 29),
            datetime.date(2020, 3, 2),
            "output was datetime.date(2020, 2, 29) and is now datetime.date(2020, 3, 2)",
        ),
    ],
)
def test_message_describes_the_worst_mismatch(before, after, expected):
    assert describe_mismatch(before, after) == expected


NESTED = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | inner.map(Box),
    max_leaves=8,
)


@given(NESTED, NESTED)
def test_any_value_matches_itself_and_any_mismatch_can_be_formatted(one, other):
    assert describe_mismatch(one, one) is None
    assert describe_mismatch(one, other) != ""


@given(st.integers(-25, 25), st.sampled_from(["float32", "float64"]))
def test_verdict_does_not_depend_on_the_scale(exponent, dtype):
    left, right = (RANDOM * 10.0**exponent).astype(dtype), RANDOM.T.astype(dtype)
    product = left @ right
    assert describe_mismatch(product, left[:, ::-1].copy() @ right[::-1].copy()) is None
    assert describe_mismatch(product, product * 1.01)
    assert describe_mismatch(product, np.zeros_like(product))


@pytest.mark.parametrize("fill", [-1e3, -1e4, 1e4, 1e9, -1e9, np.finfo("float32").min])
@pytest.mark.parametrize("drift", [1, 1 - 1e-7])
def test_mask_widens_nothing_even_if_it_moves(fill, drift):
    def create_masked(values, fill):
        return np.where(np.arange(64) > 3, fill, values).astype("float32")

    assert (
        describe_mismatch(create_masked(RANDOM, fill), create_masked(RANDOM, fill * drift)) is None
    )
    assert describe_mismatch(
        create_masked(RANDOM, fill), create_masked(RANDOM * 1.01, fill * drift)
    )


def test_array_tolerance_depends_on_the_dtype():
    ones = np.ones((2, 3), "float32")
    assert describe_mismatch(ones, ones * np.float32(1 + 1e-6)) is None
    assert describe_mismatch(ones.astype("float64"), ones.astype("float64") * (1 + 1e-6))
    assert (
        describe_mismatch(ones.astype("float16"), ones.astype("float16") * np.float16(1.002))
        is None
    )
    assert describe_mismatch([ones], [ones + np.float32([[0, 1, 0], [0, 0, 2]])]) == (
        "output[0][1, 2] was 1.0 and is now 3.0 (off by 2; 2 of 6 values differ)"
    )
    assert "is now NaN" in describe_mismatch(ones[0], np.float32([9, np.nan, 1]))
    assert describe_mismatch(ones, ones.T) == "output was float32[2, 3] and is now float32[3, 2]"
    assert "off by 255" in describe_mismatch(np.uint8([0]), np.uint8([255]))
    assert "off by 1" in describe_mismatch(np.int64([2**62]), np.int64([2**62 + 1]))
    assert describe_mismatch(np.array(["a"]), np.array(["b"]))
    assert describe_mismatch(np.zeros((0, 2)), np.zeros((0, 2))) is None


def test_narrow_floats_of_torch_and_of_numpy_are_the_same_type():
    torch, narrow = needs.require_module("torch"), needs.require_module("ml_dtypes")
    ones = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    assert describe_mismatch(ones, np.full(2, 1.01, narrow.bfloat16)) is None
    assert describe_mismatch(ones, ones * 2).startswith("output[0] was 1.0 and is now 2.0")
    assert describe_mismatch(ones.to(torch.float8_e5m2), np.ones(2, narrow.float8_e5m2)) is None


def test_masked_arrays_compare_masks_and_ignore_masked_values():
    old = np.ma.array([1.0, 2], mask=[0, 1])
    assert describe_mismatch(old, np.ma.array([1.0, 9], mask=[0, 1])) is None
    assert "[1] was masked and is now 2.0" in describe_mismatch(
        old, np.ma.array([1.0, 2], mask=[0, 0])
    )


def test_data_frame_keeps_its_labels_and_its_integers():
    pandas = needs.require_module("pandas")
    frame = pandas.DataFrame({"id": [10**8, 2], "b": [2.0, math.nan], "c": ["x", None]})
    assert describe_mismatch(frame, frame.copy()) is None
    assert "output.columns[0]" in describe_mismatch(frame, frame[["b", "id", "c"]])
    assert "output['id'][0] was 100000000 and" in describe_mismatch(
        frame, frame.assign(id=frame.id + 1)
    )
    assert "output.index" in describe_mismatch(frame.b, frame.b.set_axis([1, 0]))


def test_graph_outputs_may_be_renamed_or_added_to_but_not_reordered():
    old = NamedOutputs(a=1, b=2)
    assert describe_mismatch(old, NamedOutputs(x=1, b=2, more=3)) is None
    assert describe_mismatch(old, NamedOutputs(b=2, a=1)).startswith(
        "the order of the outputs was ['a', 'b']"
    )
    assert describe_mismatch(old, NamedOutputs(more=3, a=1, b=2))
    assert describe_mismatch(old, NamedOutputs(a=1))
    assert describe_mismatch(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1))


def test_users_tolerance_replaces_the_default_for_finite_floats_alone():
    assert describe_mismatch(100.0, 101.0, rtol=0.02) is None
    assert describe_mismatch(np.zeros(2), np.full(2, 0.4), atol=0.5) is None
    assert describe_mismatch(1.0, 1.0 + 1e-12, rtol=0)
    assert describe_mismatch(100, 101, rtol=1, atol=5)
    assert describe_mismatch(1.0, math.inf, atol=math.inf)


def test_match_has_the_statistics_of_the_comparison():
    verdict = compare({"a": 1.0, "b": [math.nan]}, {"a": 1 + 2**-40, "b": [math.nan]})
    assert verdict == Match(2, 1, 2**-40, 2**-40, 1e-7, frozenset([("b",)]))


def test_object_without_equality_cannot_be_compared():
    with pytest.raises(CheckSkippedError, match="<object>"):
        compare(object(), object())


@pytest.mark.parametrize(("dtype", "depth"), [("float32", 1e4), ("float16", 1e3)])
def test_masks_that_were_added_to_scores_widen_nothing_where_they_overlap(dtype, depth):
    masks = np.minimum(np.arange(64) // 4, 1) * (1 + (np.arange(64) > 50)) * -depth
    before, after = ((RANDOM * scale + masks).astype(dtype) for scale in (1, 1.2))
    assert describe_mismatch(before, after)
    assert dtype == "float16" or describe_mismatch(
        before[0].tolist(), (RANDOM * 1.0001 + masks)[0].tolist()
    )


def test_fields_of_a_named_tuple_count_unless_the_other_has_none():
    pair, swapped = (collections.namedtuple("Pair", names) for names in ("a b", "b a"))
    assert "order" in describe_mismatch(pair(1, 2), swapped(1, 2))
    assert describe_mismatch(pair(1, 2), (1, 2)) is None
    assert describe_mismatch(pair(1, 2), [1, 2]) == "output was a tuple of 2 and is now a list of 2"


def test_nan_key_matches_nan_key():
    assert describe_mismatch({float("nan"): 1}, {float("nan"): 1}) is None


@pytest.mark.parametrize("holder", ["array", "Series", "DataFrame", "Index"])
def test_integers_of_pandas_are_exact_beside_a_missing_value(holder):
    pandas = needs.require_module("pandas")

    def create_column(*values):
        return getattr(pandas, holder)(pandas.array(values, dtype="Int64"))

    assert describe_mismatch(create_column(10**8, None), create_column(10**8, None)) is None
    assert "off by 1" in describe_mismatch(
        create_column(10**8, None), create_column(10**8 + 1, None)
    )
    assert describe_mismatch(create_column(1, None), create_column(1, 0))


def test_large_value_that_most_floats_share_widens_nothing():
    assert describe_mismatch([1e12, 0.5, 1e12], [1e12 + 1e-3, 0.9, 1e12 + 1e-3])


@pytest.mark.parametrize(("dtype", "max_score"), [("float16", 1), ("float32", 0.02)])
@pytest.mark.parametrize("factor", [0, 1.1])
def test_rounding_in_large_columns_hides_no_change_in_a_small_one(dtype, max_score, factor):
    generator = np.random.default_rng(0)
    boxes, scores = generator.uniform(0, 640, (300, 4)), generator.uniform(0, max_score, (300, 1))
    before = np.hstack([boxes, scores]).astype(dtype)
    after = np.nextafter(before, np.array(1000, dtype))
    assert describe_mismatch(before, after) is None
    after[:, 4] *= factor
    assert compare(before, after).path[0].indexes[1] == 4
    assert compare(before.T, after.T).path[0].indexes[0] == 4


@pytest.mark.parametrize("row_spread", [0, 0.01])
def test_column_that_is_small_by_cancellation_has_the_tolerance_of_the_others(row_spread):
    means = np.where(np.arange(64) == 7, 0, RANDOM[0])
    noise = np.random.default_rng(1).standard_normal((2, 32, 64))
    before = means + row_spread * noise[0]
    assert (
        describe_mismatch(before.astype("float16"), (before + 5e-4 * noise[1]).astype("float16"))
        is None
    )


def test_cosine_similarity_is_that_of_the_worst_row():
    before = RANDOM.astype("float32")
    after = (before + 0.1 * RANDOM[::-1]).astype("float16")
    match = compare(before, after, min_cosine=0.9)
    assert 0.98 < match.similarity.cosine < 0.999
    assert match.error == pytest.approx(0.1, rel=0.05)
    after[3] = RANDOM[5]
    mismatch = compare(before, after, min_cosine=0.9)
    assert (mismatch.violation.scope, mismatch.violation.tolerance) == ("row 3", 0.9)
    after[3] = np.nan
    assert isinstance(compare(before, after, min_cosine=-1), Mismatch)
