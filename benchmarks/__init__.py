"""Time and memory benchmarks, each relative to a baseline in the same run: `make bench`."""
