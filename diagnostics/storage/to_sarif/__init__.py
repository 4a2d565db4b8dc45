"""Conversion of a recorder's contents to a validated SARIF log."""
