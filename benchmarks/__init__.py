"""Scripts that measure kernelgate itself, for docs/figures.md. Run them as `python -m benchmarks.NAME`."""
