"""Dask arrays as input. This package is imported only when the input is a Dask collection."""

from .chunks import as_row_chunks, chunk_like_rows, map_row_chunks
from .dataset import DaskDataset
from .labels import count_cells_by_chunk, drop_label

__all__ = [
    "DaskDataset",
    "as_row_chunks",
    "chunk_like_rows",
    "count_cells_by_chunk",
    "drop_label",
    "map_row_chunks",
]
