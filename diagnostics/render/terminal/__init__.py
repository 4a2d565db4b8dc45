"""Terminal output in the style of rustc's diagnostics."""
