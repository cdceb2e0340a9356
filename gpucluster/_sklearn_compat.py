"""The only module that imports from scikit-learn's private modules."""

from sklearn.utils._param_validation import (
    HasMethods,
    Hidden,
    Interval,
    StrOptions,
    validate_parameter_constraints,
    validate_params,
)

__all__ = [
    "HasMethods",
    "Hidden",
    "Interval",
    "StrOptions",
    "get_builtin_scorers",
    "validate_parameter_constraints",
    "validate_params",
]


def get_builtin_scorers() -> list[object]:
    """Return the registered scorer objects; `get_scorer` returns only copies."""
    from sklearn.metrics._scorer import _SCORERS

    return list(_SCORERS.values())
