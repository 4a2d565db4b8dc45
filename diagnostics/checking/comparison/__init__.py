"""The comparison of two sets of outputs. It knows nothing of programs or of the log."""
