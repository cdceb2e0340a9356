// Fixed-radius tree searches. `NeighborIndex` in gpucluster/backend/protocols/neighbors.py defines
// the results, and traversal.cuh the launch. `ranges` are tables from node_ranges.cu.
#include "union_find.cuh"
#include "traversal.cuh"

extern "C" __global__ void __launch_bounds__(TRAVERSAL_LAUNCH_BOUNDS)
    sum_weights_in_radius(QueryContext context, double radius_rdist, const i64* prefix_sums,
                          i64 stop_count, i64* out) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    i64 weight = traversal.sum_weights(radius_rdist, prefix_sums, stop_count);
    if (traversal.is_active) out[traversal.position] = weight;
  });
}

// `query_mask` selects among the tree's rows. It is null for external queries, whose results are in
// row order.
extern "C" __global__ void __launch_bounds__(TRAVERSAL_LAUNCH_BOUNDS)
    find_min_in_radius(QueryContext context, double radius_rdist, const int* values,
                       const void* ranges, const void* query_mask, int* out) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    bool is_valid = traversal.is_active;
    if (query_mask && is_valid) traversal.is_active = ((const bool*)query_mask)[traversal.position];
    int min_value = is_valid && !traversal.is_active ? values[traversal.position] : SENTINEL;
    traversal.set_radius(radius_rdist);
    traversal.set_inner_radius(radius_rdist);
    traversal.traverse<true>(
        1, SENTINEL,
        [&](unsigned node, bool is_contained) {
          int node_min = ((const NodeRange*)ranges)[node].min_value;
          if (is_contained) min_value = min(min_value, node_min);
          return node_min < min_value;
        },
        [&](int first, unsigned candidates) {
          for (unsigned contained = candidates & traversal.mask_contained_columns(first); contained;
               contained &= contained - 1)
            min_value = min(min_value, values[first + __ffs(contained) - 1]);
          return filter_columns(first, candidates,
                                [&](int index) { return values[index] < min_value; });
        },
        [&](int index, double rdist) {
          if (rdist <= radius_rdist) min_value = min(min_value, values[index]);
        });
    if (is_valid) out[query_mask ? traversal.position : traversal.row] = min_value;
  });
}

// Union each core row with those within the radius at earlier positions, visiting at most
// `max_leaves` leaves. `ranges` come from an earlier state of `parents`: a node that was then in
// one set is skipped once the query is in that set.
extern "C" __global__ void __launch_bounds__(TRAVERSAL_LAUNCH_BOUNDS)
    connect_core_points(QueryContext context, double radius_rdist, int max_leaves,
                        const void* ranges, int* parents) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    int root = traversal.is_active ? parents[traversal.position] : SENTINEL;
    traversal.is_active = root != SENTINEL;
    traversal.set_radius(radius_rdist);
    traversal.set_inner_radius(radius_rdist);
    traversal.traverse<true>(
        1, max_leaves,
        [&](unsigned node, bool is_contained) {
          if (traversal.get_node_start(node) > traversal.position) return false;
          NodeRange range = ((const NodeRange*)ranges)[node];
          if (!range.is_single()) return range.min_value != SENTINEL;
          if (is_contained) root = union_sets(parents, root, range.min_value);
          return !is_contained && find_root(parents, range.min_value, root) != root;
        },
        [&](int first, unsigned candidates) {
          // Each lane finds one column's root. One union then covers all columns with that root.
          int index = first + get_lane_index();
          int column_root = index < context.rows.source.n_samples ? parents[index] : SENTINEL;
          if (column_root != SENTINEL) column_root = find_root(parents, column_root, root);
          unsigned same_root_mask = __match_any_sync(FULL_WARP_MASK, column_root);
          candidates &= __ballot_sync(FULL_WARP_MASK, column_root != SENTINEL);
          if (traversal.position - first < LEAF_SIZE) candidates &= (1u << get_lane_index()) - 1;
          for (unsigned contained = candidates & traversal.mask_contained_columns(first);
               __ballot_sync(FULL_WARP_MASK, contained);) {
            int column = contained ? __ffs(contained) - 1 : 0;
            int other = __shfl_sync(FULL_WARP_MASK, column_root, column);
            unsigned merged_mask = __shfl_sync(FULL_WARP_MASK, same_root_mask, column);
            if (contained) {
              root = union_sets(parents, root, other);
              candidates &= ~merged_mask;
              contained &= ~merged_mask;
            }
          }
          return filter_columns(first, candidates,
                                [&](int index) { return find_root(parents, index, root) != root; });
        },
        [&](int index, double rdist) {
          if (rdist <= radius_rdist) root = union_sets(parents, root, index);
        });
  });
}

// A warp sums eight columns over one of `subtree_count` subtrees, so that few queries still occupy
// the device.
// Needs: `out` zeroed.
// Atomic: integers only.
extern "C" __global__ void __launch_bounds__(LOW_OCCUPANCY_LAUNCH_BOUNDS)
    sum_values_in_radius(QueryContext context, double radius_rdist, const u64* prefix_sums,
                         int column_count, int subtree_count, u64* out) {
  constexpr int STRIP_WIDTH = 8;
  i64 strip_count = (column_count + STRIP_WIDTH - 1) / STRIP_WIDTH;
  i64 query_leaf_count = count_query_leaves(context);
  for_each_job(context.jobs, query_leaf_count * subtree_count * strip_count, [&](i64 job) {
    Traversal traversal(context,
                        job / strip_count % query_leaf_count * LEAF_SIZE + get_lane_index());
    int first_column = job % strip_count * STRIP_WIDTH;
    int width = min(STRIP_WIDTH, column_count - first_column);
    u64 sums[STRIP_WIDTH] = {};
    traversal.for_each_range_in_radius(
        subtree_count + job / strip_count / query_leaf_count, radius_rdist,
        [&](i64 start, i64 stop) {
#pragma unroll
          for (int j = 0; j < STRIP_WIDTH; j++)
            if (j < width)
              sums[j] += prefix_sums[stop * column_count + first_column + j] -
                         prefix_sums[start * column_count + first_column + j];
        });
#pragma unroll
    for (int j = 0; j < STRIP_WIDTH; j++)
      if (sums[j] && !traversal.is_aborted())
        atomicAdd(out + (i64)traversal.row * column_count + first_column + j, sums[j]);
    return JobResult{traversal.work, traversal.is_aborted()};
  });
}
