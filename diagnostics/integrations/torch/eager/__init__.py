"""Eager torch as the source program of a check, for `torch.compile`, exports and FX passes.

These modules import torch, so they are loaded only once there is something to check.
"""
