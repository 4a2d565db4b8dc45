"""The recording of passes and diagnostics. Internal: import the public names from `diagnostics`."""
