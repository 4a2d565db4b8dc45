"""The journal: an append-only file from which a log is recovered after a crash."""
