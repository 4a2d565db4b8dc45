"""Running programs for a check without affecting the host process."""
