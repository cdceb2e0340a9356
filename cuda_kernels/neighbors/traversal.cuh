// The tree traversal of all searches. A warp traverses the tree with one leaf of queries.
//
// Each lane tests boxes against its own query and radius, and the warp enters a node if any lane
// needs it. Approximate distances to a leaf are computed in registers. Pairs that they do not
// decide are queued until every lane has one to refine. See docs/development/exactness.md.
// Launch: TRAVERSAL_BLOCK_SIZE threads; no more blocks than can be resident. See for_each_job().
#pragma once
#include "exact_boxes.cuh"
#include "jobs.cuh"
#include "warp_tile.cuh"
#include "tree.cuh"

constexpr int TRAVERSAL_BLOCK_SIZE = 64;
// Covers the rounding of a float32 box distance.
constexpr float BOX_RELATIVE_FACTOR = 1 + 0x1p-17f;

// The minimum resident blocks per SM, which caps the registers; by default ptxas spills to fit more
// blocks. Kernels with much additional state use the low-occupancy bounds.
#define TRAVERSAL_LAUNCH_BOUNDS \
  TRAVERSAL_BLOCK_SIZE, (FLOAT64_BOXES ? 4 : PROJECTED_DIMS <= 3 ? 10 : PROJECTED_DIMS <= 8 ? 8 : 6)
#define LOW_OCCUPANCY_LAUNCH_BOUNDS \
  TRAVERSAL_BLOCK_SIZE, (FLOAT64_BOXES ? 4 : PROJECTED_DIMS <= 3 ? 8 : PROJECTED_DIMS <= 8 ? 6 : 4)

// Rows in tree order, padded to whole leaves. Only `source` is in the original order.
struct SortedRows {
  PackedRows packed;
  RowView source;
  const float* projected_coords;
  const int* order;
};

struct QueryContext {
  SortedRows queries;
  SortedRows rows;
  ErrorBounds error_bounds;
  const float* boxes;
  double rdist_to_packed_scale;
  int leaf_count;          // a power of two
  int first_bucket;        // nodes from this index on are scanned leaf by leaf
  int has_residual;        // whether the last coordinate is the residual norm
  float projection_error;  // the rounding error of projection, relative to the norm
  float max_distortion;    // the maximum ratio of the metric to DISTANCE_OP
  ExactTables exact;
  JobQueue jobs;
  int refine_work;  // the work of one refine batch, in leaves
};

struct RefineQueue {
  int rows[64];
  int positions[64];
  double rdists[32];
};
__shared__ RefineQueue refine_queues[TRAVERSAL_BLOCK_SIZE / 32];

// A node's minimum and the bitwise complement of its maximum (node_ranges.cu).
struct alignas(8) NodeRange {
  int min_value;
  int max_complement;
  __device__ bool is_single() const { return min_value == ~max_complement; }
};

struct Traversal {
  const QueryContext& context;
  WarpTile<DISTANCE_OP, float, unsigned> tile;
  RefineQueue& queue = refine_queues[threadIdx.x / 32];
  int position;
  int row;
  bool is_active;
  float projected_coords[PROJECTED_DIMS];
  float norm;
  float error;
  float box_threshold;  // the radius as an approximate distance to a box
  float threshold;      // the radius as an approximate distance to a row
  float box_distance;   // the approximate distance to the current node's box
  float inner_radius = -1;
  ExactQuery exact;
  double box_rdist = 0;        // a lower bound from the current node's float64 box
  ExactColumns exact_columns;  // of the last leaf, unless `uses_approx_distances`
  bool uses_approx_distances = true;
  // Uniform over the warp:
  unsigned work = 0;
  int refine_batch_count = 0;  // -1 once the traversal is aborted
  int refine_excess = 0;       // 2 * refine_batch_count - leaves visited, summed over lanes

  __device__ Traversal(const QueryContext& context, i64 index)
      : context(context), position(index), exact(context.exact, context.rows.source, index) {
    is_active = index < context.queries.source.n_samples;
    row = context.queries.order[index];
    norm = context.queries.packed.norms[index];
    error = context.queries.packed.errors[index];
#pragma unroll
    for (int j = 0; j < PROJECTED_DIMS; j++)
      projected_coords[j] = context.queries.projected_coords[index * COORD_PITCH + j];
  }

  // Set the search radius to `rdist`. It may shrink during a traversal.
  __device__ void set_radius(double rdist) {
    set_packed_radius(round_up_to_float(rdist_to_packed_length(rdist)));
    if (FLOAT64_BOXES) exact.set_outer_rdist(rdist);
  }

  __device__ void set_packed_radius(float radius) {
    // Clamping never increases a distance, so only the rounding error counts here.
    float outer_radius = radius + fminf(error, norm * context.error_bounds.rounding_error +
                                                   context.error_bounds.absolute_error);
    threshold = compute_approx_threshold(outer_radius, norm, IS_SQUARED, context.rows.packed,
                                         context.error_bounds);
    outer_radius +=
        bound_operand_error(norm, outer_radius, context.rows.packed, context.error_bounds);
    box_threshold = fminf(length_to_approx_distance(outer_radius + (norm + norm + outer_radius) *
                                                                       context.projection_error) *
                              BOX_RELATIVE_FACTOR,
                          0x1p127f);
  }

  // Rows that the bounds prove to be within `rdist` are contained, and need no refinement.
  __device__ void set_inner_radius(double rdist) {
    inner_radius =
        (float)fmin(rdist_to_packed_length(rdist) * (1 - 0x1p-20) / context.max_distortion,
                    0x1p60) -
        error * ROUND_UP;
    if (FLOAT64_BOXES) exact.set_inner_rdist(rdist);
  }

  __device__ void stop() { box_threshold = -2; }

  __device__ bool is_aborted() const { return refine_batch_count < 0; }

  // Whether the current node is within the search radius.
  __device__ bool intersects_node(unsigned node) const {
    return is_within_radius(node, {box_distance, box_rdist});
  }

  __device__ int get_node_start(unsigned node) const {
    return min(
        ((i64)(node << (__clz(node) - __clz(context.leaf_count))) - context.leaf_count) * LEAF_SIZE,
        (i64)get_row_count());
  }

  __device__ int get_node_stop(unsigned node) const {
    return min((((node + 1ll) << (__clz(node) - __clz(context.leaf_count))) - context.leaf_count) *
                   LEAF_SIZE,
               (i64)get_row_count());
  }

  // The mask of the last leaf's columns that are provably within the inner radius.
  __device__ unsigned mask_contained_columns(int first) const {
    unsigned exact_contained =
        FLOAT64_BOXES && !uses_approx_distances ? exact_columns.contained : 0;
    if (!__ballot_sync(FULL_WARP_MASK, uses_approx_distances && inner_radius > 0))
      return exact_contained;
    float margin =
        inner_radius + context.boxes[(context.leaf_count + (i64)first / LEAF_SIZE) * BOX_PITCH +
                                     2 * PROJECTED_DIMS] *
                           ROUND_UP;
    float contained = length_to_approx_distance(margin) / context.error_bounds.relative_factor -
                      norm * norm * context.error_bounds.norm_term * ROUND_UP;
    unsigned columns = tile.mask_columns_within(margin > 0 ? contained : -infinity(), LEAF_SIZE);
    return uses_approx_distances ? columns : exact_contained;
  }

  // Visit the subtree of `node` within the radius, nearer children first, up to `max_leaves`
  // leaves.
  // - `visit_node(node, is_contained)` returns whether this lane descends. `is_contained` is true
  //   only with TESTS_CONTAINMENT, if the whole node is within the inner radius.
  // - `visit_leaf(first, candidates)` is warp-collective, for the leaf at position `first`. It
  //   returns the subset of the `candidates` mask to refine.
  // - `visit_row(position, rdist)` receives each refined row before the traversal ends.
  template <bool TESTS_CONTAINMENT, typename VisitNode, typename VisitLeaf, typename VisitRow>
  __device__ void traverse(unsigned node, int max_leaves, VisitNode visit_node,
                           VisitLeaf visit_leaf, VisitRow visit_row) {
    set_node_bound(is_active ? compute_node_bound<TESTS_CONTAINMENT>(node)
                             : NodeBound{infinity(), 0});
    float stack_distances[27];
    double stack_rdists[FLOAT64_BOXES ? 27 : 1];
    unsigned stack_mask = 0;  // the depths that have an unvisited sibling
    int queue_size = 0;
    u64 own_slots = 0;  // the mask of this lane's slots in the queue

    auto refine_queue = [&] {
      int lane = get_lane_index();
      int overflow_slot = 32 + lane;
      __syncwarp();
      if (lane < queue_size)
        queue.rdists[lane] = compute_exact_rdist<DISTANCE_OP>(
            context.queries.source, queue.rows[lane], context.rows.source,
            context.rows.order[queue.positions[lane]]);
      __syncwarp();
      for (unsigned remaining = own_slots; remaining; remaining &= remaining - 1)
        visit_row(queue.positions[__ffs(remaining) - 1], queue.rdists[__ffs(remaining) - 1]);
      __syncwarp();
      if (overflow_slot < queue_size) {
        queue.rows[lane] = queue.rows[overflow_slot];
        queue.positions[lane] = queue.positions[overflow_slot];
      }
      __syncwarp();
      own_slots >>= 32;
      queue_size = max(queue_size - 32, 0);
      work += context.refine_work;
      refine_batch_count++;
      refine_excess += 2;
    };

    while (max_leaves > 0) {
      bool active = intersects_node(node) && visit_node(node, box_distance < 0);
      unsigned active_mask = __ballot_sync(FULL_WARP_MASK, active);
      if (active_mask && node < context.first_bucket) {
        NodeBound left = compute_node_bound<TESTS_CONTAINMENT>(2 * node);
        NodeBound right = compute_node_bound<TESTS_CONTAINMENT>(2 * node + 1);
        if (!active) left.box_distance = right.box_distance = infinity();
        unsigned left_mask = __ballot_sync(FULL_WARP_MASK, is_within_radius(2 * node, left));
        unsigned right_mask = __ballot_sync(FULL_WARP_MASK, is_within_radius(2 * node + 1, right));
        unsigned right_nearer_mask =
            __ballot_sync(FULL_WARP_MASK, is_right_nearer(node, left, right)) & right_mask;
        if (left_mask | right_mask) {
          bool descends_right = 2 * __popc(right_nearer_mask) > __popc(left_mask | right_mask);
          node = 2 * node + descends_right;
          set_node_bound(descends_right ? right : left);
          if (left_mask && right_mask) {
            int depth = 31 - __clz(node);
            stack_mask |= 1u << depth;
            stack_distances[depth] = descends_right ? left.box_distance : right.box_distance;
            if (FLOAT64_BOXES) stack_rdists[depth] = descends_right ? left.rdist : right.rdist;
          }
          continue;
        }
      } else if (active_mask) {
        for (int first = get_node_start(node), stop = get_node_stop(node); first < stop;
             first += LEAF_SIZE) {
          unsigned candidates = filter_leaf(first, min(LEAF_SIZE, stop - first), active);
          max_leaves--;
          work++;
          refine_excess -= __popc(active_mask);
          if (!active || box_threshold < 0) candidates = 0;
          if (!__ballot_sync(FULL_WARP_MASK, candidates)) continue;
          candidates = visit_leaf(first, candidates);
          for (unsigned enqueue_mask; (enqueue_mask = __ballot_sync(FULL_WARP_MASK, candidates));
               candidates &= candidates - 1) {
            if (int slot = queue_size + count_lower_lanes(enqueue_mask); candidates) {
              queue.rows[slot] = row;
              queue.positions[slot] = first + __ffs(candidates) - 1;
              own_slots |= 1ull << slot;
            }
            if ((queue_size += __popc(enqueue_mask)) >= 32) refine_queue();
          }
        }
      }
      if (refine_batch_count > context.jobs.max_refine_batches && refine_excess > 0) {
        is_active = false;
        refine_batch_count = -1;
        return;
      }
      if (!stack_mask || !__ballot_sync(FULL_WARP_MASK, is_active && box_threshold >= 0)) break;
      int depth = 31 - __clz(stack_mask);
      stack_mask ^= 1u << depth;
      node = (node >> (31 - __clz(node) - depth)) ^ 1;
      set_node_bound({stack_distances[depth], FLOAT64_BOXES ? stack_rdists[depth] : 0});
    }
    if (queue_size) refine_queue();
  }

  // Call `visit_range(start, stop)` on ranges of positions that partition the rows within `rdist`.
  template <typename VisitRange>
  __device__ void for_each_range_in_radius(unsigned node, double rdist, VisitRange visit_range) {
    for_each_in_radius(node, rdist, visit_range, [&](int first, unsigned columns) {
      // Adding the lowest set bit carries to the end of its run of set bits.
      for (u64 remaining = columns, run_end; remaining; remaining &= run_end) {
        run_end = remaining + (remaining & (0 - remaining));
        visit_range(first + __ffsll(remaining) - 1, first + __ffsll(run_end) - 1);
      }
    });
  }

  // The total weight within `rdist`, capped at `stop_count`. Null `prefix_sums` mean unit weights.
  __device__ i64 sum_weights(double rdist, const i64* prefix_sums, i64 stop_count) {
    i64 weight = 0;
    auto add_weight = [&](i64 increment) {
      if ((weight += increment) >= stop_count) stop();
    };
    for_each_in_radius(
        1, rdist,
        [&](int start, int stop) {
          add_weight(prefix_sums ? prefix_sums[stop] - prefix_sums[start] : stop - start);
        },
        [&](int first, unsigned columns) {
          i64 increment = prefix_sums ? 0 : __popc(columns);
          for (; prefix_sums && columns; columns &= columns - 1)
            increment +=
                prefix_sums[first + __ffs(columns)] - prefix_sums[first + __ffs(columns) - 1];
          add_weight(increment);
        });
    return min(weight, stop_count);
  }

 private:
  // Lower bounds on the distance to a node, from its projected box and from its float64 box.
  struct NodeBound {
    float box_distance;
    double rdist;
  };

  __device__ void set_node_bound(NodeBound bound) {
    box_distance = bound.box_distance;
    box_rdist = bound.rdist;
  }

  __device__ bool is_within_radius(unsigned node, NodeBound bound) const {
    if (!(bound.box_distance <= box_threshold)) return false;
    return !FLOAT64_BOXES || exact.is_within(bound.rdist, exact.get_min_row(node));
  }

  __device__ bool is_right_nearer(unsigned node, NodeBound left, NodeBound right) const {
    if (FLOAT64_BOXES && left.rdist != right.rdist) return right.rdist < left.rdist;
    if (!FLOAT64_BOXES || left.box_distance != right.box_distance)
      return right.box_distance < left.box_distance;
    // The box of a node that spans several regions is a weak bound, so a self-query visits its own
    // leaf first.
    bool is_self_query = context.queries.order == context.rows.order;
    if (is_self_query && get_node_start(node) <= position && position < get_node_stop(node))
      return position >= get_node_start(2 * node + 1);
    return exact.get_min_row(2 * node + 1) < exact.get_min_row(2 * node);
  }

  template <bool TESTS_CONTAINMENT>
  __device__ NodeBound compute_node_bound(unsigned node) const {
    if (!FLOAT64_BOXES || exact.shares_region(node))
      return {compute_box_distance<TESTS_CONTAINMENT>(node), 0};
    float projected_distance =
        context.exact.query_regions ? 0 : compute_box_distance<TESTS_CONTAINMENT>(node);
    if (!(projected_distance <= box_threshold)) return {infinity(), infinity()};
    double rdist = exact.compute_lower_bound(node);
    return {TESTS_CONTAINMENT && rdist <= exact.inner_rdist && exact.contains(node)
                ? -1.0f
                : projected_distance,
            rdist};
  }

  // The mask of the columns that may be within the radius, for the leaf at position `first`.
  __device__ unsigned filter_leaf(int first, int count, bool active) {
    unsigned columns = 0;
    if (FLOAT64_BOXES)
      uses_approx_distances = active && exact.shares_region(context.leaf_count + first / LEAF_SIZE);
    if (!FLOAT64_BOXES || __ballot_sync(FULL_WARP_MASK, uses_approx_distances)) {
      compute_leaf_distances(first);
      columns = tile.mask_columns_within(threshold, count);
    }
    if (!FLOAT64_BOXES) return columns;
    if (__ballot_sync(FULL_WARP_MASK, active && !uses_approx_distances))
      work += LEAF_SIZE * context.refine_work;
    exact_columns = exact.classify_leaf_rows(first, active && !uses_approx_distances ? count : 0,
                                             context.rows.order);
    return uses_approx_distances ? columns : exact_columns.candidates;
  }

  template <typename VisitRange, typename VisitColumns>
  __device__ void for_each_in_radius(unsigned root, double rdist, VisitRange visit_range,
                                     VisitColumns visit_columns) {
    set_radius(rdist);
    set_inner_radius(rdist);
    traverse<true>(
        root, SENTINEL,
        [&](unsigned node, bool is_contained) {
          if (is_contained) visit_range(get_node_start(node), get_node_stop(node));
          return !is_contained;
        },
        [&](int first, unsigned candidates) {
          unsigned contained = candidates & mask_contained_columns(first);
          visit_columns(first, contained);
          return candidates & ~contained;
        },
        [&](int index, double row_rdist) {
          if (row_rdist <= rdist) visit_range(index, index + 1);
        });
  }

  __device__ int get_row_count() const { return context.rows.source.n_samples; }
  __device__ double rdist_to_packed_length(double rdist) const {
    return (IS_SQUARED ? sqrt(rdist) : rdist) * context.rdist_to_packed_scale;
  }
  __device__ static float length_to_approx_distance(float length) {
    return IS_SQUARED ? length * length : length;
  }

  // The approximate distance to a node's box: infinite if it is empty, and -1 if it is contained.
  template <bool TESTS_CONTAINMENT>
  __device__ float compute_box_distance(unsigned node) const {
    const auto* box = (const Vector<float>*)(context.boxes + (i64)node * BOX_PITCH);
    float min_distance = 0;
    float max_distance = 0;
    Vector<float> part;
#pragma unroll
    for (int j = 0; j < PROJECTED_DIMS; j++) {
      if (j % 2 == 0) part = box[j / 2];
      float below = part.elements[j % 2 * 2] - projected_coords[j];
      float above = projected_coords[j] + part.elements[j % 2 * 2 + 1];
      min_distance = tile.accumulate<DISTANCE_OP>(min_distance, fmaxf(fmaxf(below, above), 0.0f));
      // Two residuals may have opposite directions.
      bool is_residual = PROJECTED_DIMS > 8 && j == PROJECTED_DIMS - 1 && context.has_residual;
      max_distance = tile.accumulate<DISTANCE_OP>(
          max_distance, is_residual ? projected_coords[j] - part.elements[3] : fminf(below, above));
    }
    if (!TESTS_CONTAINMENT) return min_distance;
    float margin =
        inner_radius +
        (PROJECTED_DIMS % 2 ? part.elements[2] : box[PROJECTED_DIMS / 2].elements[0]) * ROUND_UP;
    if (PROJECTED_DIMS > 8) margin -= (norm + norm + inner_radius) * context.projection_error;
    return margin > 0 && max_distance * BOX_RELATIVE_FACTOR <= length_to_approx_distance(margin)
               ? -1.0f
               : min_distance;
  }

  __device__ void compute_leaf_distances(int first) {
    int vector_count =
        PROJECTED_DIMS <= 8 ? COORD_PITCH / 4 : context.rows.packed.width / tile.WORDS_PER_VECTOR;
    const auto* quad =
        (const Vector<float>*)context.queries.packed.words + (i64)(position & -4) * vector_count;
    const auto* leaf = (const Vector<float>*)context.rows.packed.words + (i64)first * vector_count;
    auto load_vector = [&](const Vector<float>* from, int row, int v) {
      return !tile.USES_TENSOR_CORES || v < vector_count ? from[row * vector_count + v]
                                                         : Vector<float>{};
    };
    auto a = [&](int i, int v) { return load_vector(quad, i, v); };
    auto b = [&](int c, int v) { return load_vector(leaf, c, v); };
    tile.for_each_element([&](int i, int c) { tile.approx_distances[i][c] = 0; });
    if (tile.USES_TENSOR_CORES) {
      tile.accumulate_dot_products(a, b, vector_count, LEAF_SIZE);
      const float* norms = context.rows.packed.norms + first;
      tile.expand_dot_products(norm, [&](int c) { return norms[c] * norms[c]; });
    } else {
      tile.accumulate_differences<(PROJECTED_DIMS < 4 ? PROJECTED_DIMS : 4)>(
          tile.approx_distances, a, b, vector_count, LEAF_SIZE);
    }
  }
};

__device__ inline i64 count_query_leaves(const QueryContext& context) {
  return (context.queries.source.n_samples + LEAF_SIZE - 1) / LEAF_SIZE;
}

// Call `visit(traversal)` for each leaf of queries.
template <typename Visit>
__device__ inline void for_each_query_leaf(const QueryContext& context, Visit visit) {
  for_each_job(context.jobs, count_query_leaves(context), [&](i64 job) {
    Traversal traversal(context, job * LEAF_SIZE + get_lane_index());
    visit(traversal);
    return JobResult{traversal.work, traversal.is_aborted()};
  });
}

// The subset of the `columns` mask whose positions satisfy `predicate`.
template <typename Predicate>
__device__ inline unsigned filter_columns(int first, unsigned columns, Predicate predicate) {
  for (unsigned remaining = columns; remaining; remaining &= remaining - 1)
    if (!predicate(first + __ffs(remaining) - 1)) columns ^= remaining & -remaining;
  return columns;
}
