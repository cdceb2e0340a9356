"""The algorithms, written once on the primitives of `gpucluster.backend`."""
