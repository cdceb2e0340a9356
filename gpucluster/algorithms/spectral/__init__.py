"""Spectral clustering: affinities, the eigenvectors of their Laplacian, and labels from those."""
