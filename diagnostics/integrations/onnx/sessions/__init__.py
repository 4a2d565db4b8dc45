"""Checks the host's onnxruntime sessions against the source of their model."""
