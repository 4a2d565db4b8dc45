"""Clears the outputs at padded tokens, which a lossy stage need not preserve.

In a correct int8 MiniLM, the cosine similarity of a padded token's row can be below 0.3.
"""

import numpy as np

from diagnostics.checking import NamedOutputs
from diagnostics.integrations.onnx.feeds import Feed, are_floats

_MASK_NAMES = ("attention_mask", "input_mask")
# The token axis by rank: (batch, token, feature), and a KV cache's (batch, head, token, feature).
_TOKEN_AXES = {3: 1, 4: 2}


def clear_padding(feed: Feed, outputs: NamedOutputs) -> NamedOutputs:
    """Return `outputs` with zeros for the finite values of each token that `feed` masks out."""
    masks = [np.asarray(feed[name]) for name in _MASK_NAMES if name in feed]
    mask = masks[0] if masks else None
    if mask is None or mask.ndim != 2 or mask.dtype.kind not in "biu" or mask.all():
        return outputs
    # With a KV cache, the mask also covers earlier tokens, which precede the new ones.
    token_shapes = {np.shape(value) for value in feed.values() if isinstance(value, np.ndarray)}
    cleared = NamedOutputs(outputs)
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray) or not are_floats(value.dtype):
            continue
        if (axis := _TOKEN_AXES.get(value.ndim)) is None:
            continue
        batch_size, token_count = value.shape[0], value.shape[axis]
        is_aligned = batch_size == mask.shape[0] and 0 < token_count <= mask.shape[1]
        if is_aligned and (batch_size, token_count) in token_shapes:
            other_axes = [index for index in range(1, value.ndim) if index != axis]
            is_padded = np.expand_dims(mask[:, -token_count:] == 0, other_axes)
            cleared[name] = np.where(is_padded & np.isfinite(value), np.zeros_like(value), value)
    return cleared
