"""Fitted models as files of JSON and arrays. docs/saved-models.md specifies the format."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from ..files import FilePath
from ._archive import read_archive, write_archive
from ._estimators import get_estimator_name
from ._fields import check_format
from ._values import Decoder, Encoder

__all__ = ["load", "load_with_extras", "save"]


def save(model: Any, path: FilePath, *, extras: dict[str, Any] | None = None) -> None:
    """Write a fitted gpucluster estimator to a file that `load` can open on any device.

    The file is written atomically. A value that the format cannot store, such as a callable metric,
    raises `ValueError` before anything is written.

    Parameters
    ----------
    model : estimator
        A fitted gpucluster estimator.
    path : str or path
        The file to write.
    extras : dict, default=None
        User metadata that `load_with_extras` returns: JSON-compatible values and numeric NumPy
        arrays.
    """
    name = get_estimator_name(model)
    check_is_fitted(model, "device_")
    if not isinstance(extras, dict | None):
        raise ValueError(f"extras must be a dict; got {type(extras).__name__}.")
    encoder = Encoder()
    try:
        document = {
            "model": encoder.encode_estimator(model),
            "extras": encoder.encode_dict(extras or {}, "extras/"),
        }
    except ValueError as error:
        raise ValueError(f"This {name} cannot be saved: {error}") from None
    write_archive(path, document, encoder.arrays)


def load(path: FilePath, *, device: str | None = None) -> Any:
    """Read an estimator that `save` wrote.

    No code from the file is executed. A corrupt file, or one with a newer format version, raises
    `ValueError`.

    Parameters
    ----------
    path : str or path
        The file to read.
    device : str, default=None
        Overrides the model's `device` parameter, unless `None`.

    Returns
    -------
    model : estimator
        The fitted estimator, with NumPy and SciPy arrays as its attributes.
    """
    return load_with_extras(path, device=device)[0]


def load_with_extras(path: FilePath, *, device: str | None = None) -> tuple[Any, dict[str, Any]]:
    """Read an estimator that `save` wrote, together with its `extras`.

    Parameters
    ----------
    path, device
        As in `load`.

    Returns
    -------
    model : estimator
        The fitted estimator.
    extras : dict
        The `extras` passed to `save`, or an empty dict.
    """
    if not isinstance(device, str | None):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {device!r}.")
    with read_archive(path) as (document, read_array):
        decoder = Decoder(read_array, device)
        check_format("device_" in document["model"]["state"], "device_ is missing")
        return decoder.decode_estimator(document["model"]), decoder.decode_dict(document["extras"])
