// Bulk operations on a union-find array.
// Launch: one thread per item or pair.
#include "union_find.cuh"

extern "C" __global__ void union_pairs(int* parents, const int* first, const int* second,
                                       i64 count) {
  for (i64 i = get_thread_index(); i < count; i += get_thread_count())
    union_sets(parents, find_root(parents, first[i]), second[i]);
}

// Set each item's parent to its root. Items whose parent is SENTINEL belong to no set.
// If `min_rows` is not null, min_rows[root] receives the minimum of `rows` over the set.
// Needs: `min_rows` filled with SENTINEL.
extern "C" __global__ void flatten_sets(int* parents, int n, const int* rows, int* min_rows) {
  for (i64 i = get_thread_index(); i < n; i += get_thread_count()) {
    if (parents[i] == SENTINEL) continue;
    int root = parents[i];
    if (parents[root] != root) {
      root = find_root(parents, i);
      atomicMin(parents + i, root);
    }
    if (min_rows && rows[i] < min_rows[root]) atomicMin(min_rows + root, rows[i]);
  }
}

extern "C" __global__ void relabel_roots(int* parents, int n, const int* root_labels) {
  for (i64 i = get_thread_index(); i < n; i += get_thread_count())
    if (parents[i] != SENTINEL) parents[i] = root_labels[parents[i]];
}
