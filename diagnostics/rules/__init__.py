"""Rules, levels and rule catalogues. Internal: import the public names from `diagnostics`."""
