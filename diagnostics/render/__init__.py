"""Internal renderers of SARIF logs. They use only the data in a log."""
