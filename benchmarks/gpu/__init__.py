"""GPU benchmark suites, one module per algorithm family, and kernel tools."""
