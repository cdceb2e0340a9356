"""Run unmodified scikit-learn code on gpucluster."""

from ._patch import patch_sklearn, unpatch_sklearn

__all__ = ["patch_sklearn", "unpatch_sklearn"]
