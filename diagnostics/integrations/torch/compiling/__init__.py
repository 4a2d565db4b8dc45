"""`torch.compile`: recording what it does, and checking what the compiled code computes.

`stages`, `switches`, `patches`, `instrumentor` and the two modules of interceptors are imported
before torch is. The others import torch, so they are loaded only once something is compiled.
"""
