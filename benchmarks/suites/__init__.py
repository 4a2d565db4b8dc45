"""One benchmark suite per module. Each defines `measure() -> Iterator[Row]`."""
