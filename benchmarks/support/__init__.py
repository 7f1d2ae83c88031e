"""Generated inputs and plain implementations that benchmarks share with tests."""
