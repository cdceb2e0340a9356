// Each cluster's nearest neighbor under Ward's linkage, from a tree of approximate centroids.
//
// With weight = 1 / (2 * size), the merge cost of a pair is its squared distance divided by the sum
// of its weights. A query's search radius in a node thus follows from the node's minimum size.
#include "ward_clusters.cuh"
#include "traversal.cuh"

// Indexed by tree position. Absorbed clusters remain, with a size of SENTINEL.
struct TreeClusters {
  const int* cluster_ids;
  const int* sizes;
  const void* size_ranges;  // from node_ranges.cu
};

__shared__ float shared_approx_distances[TRAVERSAL_BLOCK_SIZE][LEAF_SIZE + 1];

__device__ inline float size_to_weight(int size) { return 0.5f / size; }

// The queries and rows of `context` are already in tree order, and query i is
// `query_ids[query_order[i]]`. Exact costs are computed immediately instead of queued, since the
// first one in a leaf prunes most of the others.
extern "C" __global__ void __launch_bounds__(LOW_OCCUPANCY_LAUNCH_BOUNDS)
    find_ward_neighbors_tree(QueryContext context, RowView X, WardClusters clusters,
                             TreeClusters tree_clusters, const int* query_ids,
                             const i64* query_order, int* neighbors, double* costs) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    const NodeRange* ranges = (const NodeRange*)tree_clusters.size_ranges;
    const float* approx_distances = shared_approx_distances[threadIdx.x];
    int query = query_order[traversal.row];
    int cluster_id = query_ids[query];
    float weight = size_to_weight(clusters.sizes[cluster_id]);
    float max_weight = size_to_weight(ranges[1].min_value);
    float packed_best_cost = infinity();
    float max_box_threshold;
    float node_weight;
    unsigned current_node = 1;
    WardNeighbor best;

    auto set_exact_radius = [&](float other_weight) {
      if (!FLOAT64_BOXES) return;
      double cost =
          best.cost * ((weight + other_weight) * APPROX_RELATIVE_FACTOR * APPROX_RELATIVE_FACTOR);
      traversal.exact.outer_rdist = cost + 0x1p-1000;
    };
    auto set_radius_for_weight = [&](float other_weight) {
      float radius = sqrtf(packed_best_cost * (weight + other_weight));
      traversal.set_packed_radius(radius * APPROX_RELATIVE_FACTOR +
                                  traversal.norm * APPROX_ROUNDING_ERROR);
      set_exact_radius(other_weight);
    };
    auto set_max_radius = [&] {
      set_radius_for_weight(max_weight);
      max_box_threshold = traversal.box_threshold;
    };
    // The traversal compares stacked nodes with `box_threshold`, so it must be valid for every
    // node.
    auto set_node_radius = [&] {
      set_radius_for_weight(node_weight);
      bool intersects = traversal.intersects_node(current_node);
      traversal.box_threshold = max_box_threshold;
      set_exact_radius(max_weight);
      return intersects;
    };
    set_max_radius();
    node_weight = max_weight;

    traversal.traverse<false>(
        1, SENTINEL,
        [&](unsigned node, bool) {
          current_node = node;
          node_weight = size_to_weight(ranges[node].min_value);
          return ranges[node].min_value != SENTINEL && set_node_radius();
        },
        [&](int first, unsigned candidates) {
          candidates = filter_columns(first, candidates, [&](int index) {
            return tree_clusters.sizes[index] != SENTINEL &&
                   tree_clusters.cluster_ids[index] != cluster_id;
          });
          if (!__ballot_sync(FULL_WARP_MASK, candidates)) return 0u;
          bool has_approx_distances =
              !FLOAT64_BOXES || __ballot_sync(FULL_WARP_MASK, traversal.uses_approx_distances);
          __syncwarp();
          traversal.tile.for_each_element([&](int i, int c) {
            float approx_distance =
                has_approx_distances ? traversal.tile.approx_distances[i][c] : 0;
            shared_approx_distances[(threadIdx.x & ~3u) + i][traversal.tile.get_column(c)] =
                approx_distance;
          });
          __syncwarp();
          int column = __ffs(candidates) - 1;
          float min_estimate = infinity();
          for (unsigned remaining = candidates; remaining; remaining &= remaining - 1) {
            int c = __ffs(remaining) - 1;
            float estimate =
                approx_distances[c] / (weight + size_to_weight(tree_clusters.sizes[first + c]));
            if (estimate < min_estimate) {
              min_estimate = estimate;
              column = c;
            }
          }
          for (; candidates; candidates ^= 1u << column, column = __ffs(candidates) - 1) {
            set_radius_for_weight(size_to_weight(tree_clusters.sizes[first + column]));
            if (traversal.uses_approx_distances && approx_distances[column] > traversal.threshold)
              continue;
            int other = tree_clusters.cluster_ids[first + column];
            best.update(compute_ward_cost<1>(X, clusters, cluster_id, other), cluster_id ^ other);
            packed_best_cost =
                best.cost * clusters.rdist_to_packed_scale * clusters.rdist_to_packed_scale +
                0x1p-100;
          }
          set_max_radius();
          set_node_radius();
          return 0u;
        },
        [](int, double) {});
    if (traversal.is_active) {
      neighbors[query] = cluster_id ^ best.rank;
      costs[query] = best.cost;
    }
  });
}
