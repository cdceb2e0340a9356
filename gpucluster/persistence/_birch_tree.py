"""The fields of Birch's tree in a file, and their validation."""

import math
import sys

import numpy as np

from ..state.birch_tree import find_leaf_level
from ._fields import FLOATS, INTEGERS, Field, ModelState, check_format, check_range

FEATURE_TREE_FIELDS = {
    "node_sizes": Field(INTEGERS, "v"),
    "leaf_order": Field(INTEGERS, "l"),
    "entry_means": Field(FLOATS, "e d"),
    "entry_counts": Field(FLOATS, "e"),
    "entry_deviations": Field(FLOATS, "e"),
    "scale": Field(float),
    "rows_seen": Field(int),
}


def check_feature_tree(state: ModelState) -> None:
    sizes = state["node_sizes"]
    order = state["leaf_order"]
    entry_count = len(state["entry_counts"])
    check_range("node_sizes", sizes, 1, entry_count)
    check_format(0 < sizes.sum() == entry_count, "node_sizes do not add up")
    _, start, stop = find_leaf_level(sizes)
    check_format(stop == len(sizes), "node_sizes does not describe a tree")
    check_format(
        np.array_equal(np.sort(order), np.arange(stop - start)), "leaf_order is not a permutation"
    )
    max_float = sys.float_info.max
    check_range("entry_means", state["entry_means"], -max_float, max_float)
    check_range("entry_counts", state["entry_counts"], 1, state["rows_seen"])
    check_range("entry_deviations", state["entry_deviations"], 0, math.inf)
    check_format(math.frexp(state["scale"])[0] == 0.5, "scale is not a power of two")
