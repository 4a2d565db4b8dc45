"""Warns of a module that is exported in training mode."""

from torch import nn

from diagnostics.checking import format_list
from diagnostics.instrumentation import Recorder, get_user_call_site
from diagnostics.integrations.rules import TRAINING_MODE
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.locations import report_at_location

_MAX_LISTED_LAYERS = 3


def warn_of_training_mode(recorder: Recorder, module: object) -> bool:
    """Warn if `module` is in training mode. Return whether that affects a built-in layer."""
    if not isinstance(module, nn.Module):
        return False
    layers = [
        f"'{name}' ({type(layer).__name__})" if name else type(layer).__name__
        for name, layer in module.named_modules()
        if getattr(layer, "training", False) and _depends_on_mode(layer)
    ]
    if getattr(module, "training", False) or layers:
        names = format_list(layers, _MAX_LISTED_LAYERS) if layers else ""
        effect = f", which changes what is computed by {names}" if layers else ""
        report_at_location(recorder, TRAINING_MODE, get_user_call_site(), effect=effect)
    return bool(layers)


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, _compat.DropoutBase):
        return layer.p > 0
    if isinstance(layer, _compat.NormalizationBase):
        return layer.track_running_stats
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, nn.RReLU)
