"""The data model, inputs, runner, verification and reports that all benchmarks share."""
