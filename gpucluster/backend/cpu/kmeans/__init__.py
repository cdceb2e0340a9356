"""K-means on the CPU."""
