// Concurrent union-find. An item's parent is a lower item of its set, or itself if it is the root.
//
// Races: a root's parent changes only by compare-and-swap, and any other parent only decreases to a
//   former ancestor. Every value that a thread can read therefore leads to the correct set, and the
//   final root is the lowest item under any schedule.
#pragma once
#include "common.cuh"

// Return the root, or `known_root` if the path reaches it. The early exit avoids contention on the
// root of a large set.
__device__ inline int find_root(int* parents, int item, int known_root = -1) {
  for (int child = -1; item != known_root;) {
    int parent = ((volatile int*)parents)[item];
    if (parent == item) break;
    if (child >= 0) atomicMin(parents + child, parent);
    child = item;
    item = parent;
  }
  return item;
}

// Merge the sets of `root`, a current or former root, and `item`. Return the root of the union.
__device__ inline int union_sets(int* parents, int root, int item) {
  int other = find_root(parents, item, root);
  while (other != root) {
    int low = min(root, other);
    int high = max(root, other);
    int old_parent = atomicCAS(parents + high, high, low);
    root = low;
    other = old_parent == high ? low : find_root(parents, old_parent, low);
  }
  return root;
}
