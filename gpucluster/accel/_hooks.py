"""The private attributes of other libraries on which the patch and the runner depend."""

import importlib

PATCH_HOOKS = (
    ("joblib.executor", "_executor_args"),
    ("joblib.externals.loky.backend.spawn", "get_preparation_data"),
    ("multiprocessing.spawn", "get_preparation_data"),
    ("sklearn.metrics._scorer", "_SCORERS"),
)
RUNNER_HOOK = "runpy", "_run_module_as_main"


def check_hook(module_name: str, attribute: str) -> None:
    """Raise if the attribute is missing: assigning to a renamed one would fail silently."""
    try:
        getattr(importlib.import_module(module_name), attribute)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"gpucluster.accel requires {module_name}.{attribute}, which the installed version "
            "does not have. Upgrade gpucluster, or import the estimators from gpucluster directly."
        ) from error
