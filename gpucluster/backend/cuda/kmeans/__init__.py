"""K-means in CUDA."""
