"""Persistence of a run: the journal while it is recorded, and the SARIF log when it ends."""
