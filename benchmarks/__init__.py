"""The benchmarks behind docs/performance.md. Run them with `make bench`."""
