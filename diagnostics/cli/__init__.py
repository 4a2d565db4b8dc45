"""The `diagnostics` command: one module for each subcommand."""
