"""Records torch's exporters, and compares their artifacts with the user's module."""
