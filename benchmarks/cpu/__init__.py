"""CPU benchmark suites, one module per algorithm family."""
