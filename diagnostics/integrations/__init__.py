"""Integrations with other libraries. Each is imported on demand."""
