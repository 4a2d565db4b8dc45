"""Generated inputs preserve the invariants of the example."""

import pytest

from tests.support import needs

needs.require_module("torch")
needs.require_module("onnx_ir")
np, onnx = needs.require_module("numpy"), needs.require_module("onnx")
InputResizer = needs.require_module(
    "diagnostics.integrations.torch.exporting.resizing"
).InputResizer


def generate_feeds(**inputs):
    """Return the first feed at each size of each axis. Each input is `(array, declared shape)`."""
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, (_, shape) in inputs.items()
    ]
    resizer = InputResizer(declared, {name: array for name, (array, _) in inputs.items()}, {})
    feeds = [
        next(resizer.resize(axis, sizes[0]), None)
        for axis in resizer.axes
        for sizes in resizer.choose_sizes(axis, 1, 1)
        if sizes
    ]
    return list(filter(None, feeds))


@pytest.mark.parametrize(
    ("batch_size", "length", "past_length"), [(2, 3, 4), (2, 3, 5), (2, 3, 3), (2, 3, 0), (4, 2, 6)]
)
def test_sum_of_two_dynamic_axes_is_preserved(batch_size, length, past_length):
    feeds = generate_feeds(
        x=(np.ones((batch_size, length)), ["batch", "new"]),
        key=(np.ones((batch_size, past_length)), ["batch", "past_key"]),
        value=(np.ones((batch_size, past_length)), ["batch", "past_value"]),
        mask=(np.ones((batch_size, length + past_length)), ["batch", "total"]),
    )
    lengths = [[array.shape[1] for array in feed.values()] for feed in feeds]
    assert all(key == value == total - new for new, key, value, total in lengths)
    assert len({new for new, *_ in lengths}) > 2


def test_sum_with_a_static_axis_is_preserved():
    feeds = generate_feeds(
        x=(np.ones(3), ["new"]), past=(np.ones(5), [5]), mask=(np.ones(8), ["total"])
    )
    assert [len(feed["mask"]) - len(feed["x"]) for feed in feeds] == [5, 5, 5]


def test_values_are_tiled_and_not_rescaled():
    boxes = np.random.default_rng(0).random((5, 4))
    feeds = generate_feeds(boxes=(boxes, ["count", 4]))
    assert {tuple(box) for feed in feeds for box in feed["boxes"]} == set(map(tuple, boxes))
    assert max(len(feed["boxes"]) for feed in feeds) > 1000


@pytest.mark.parametrize("row", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]])
@pytest.mark.parametrize(
    ("visible", "masked"), [(1, 0), (0.0, -np.inf), (True, False), (False, True)]
)
def test_no_mask_row_becomes_empty(row, visible, masked):
    feeds = generate_feeds(mask=(np.where([row, [1] * 4], visible, masked), [2, "length"]))
    assert all((feed["mask"] == visible).any(1).all() for feed in feeds)
    assert 1 in {feed["mask"].shape[1] for feed in feeds}


@pytest.mark.parametrize("rows", [[[0, 0, 1, 1], [1, 1, 0, 0]], [[False, False, True, True]]])
def test_size_at_which_a_row_may_be_empty_is_not_generated(rows):
    feeds = generate_feeds(mask=(np.array(rows), [len(rows), "length"]))
    assert [feed["mask"].shape[1] for feed in feeds] == [5, 1100]
