"""The `strata` command, inspectors and benchmarks."""
