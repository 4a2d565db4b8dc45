"""The view model: the data that every view derives from a log. It renders no output."""
