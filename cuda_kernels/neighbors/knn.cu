// k-nearest-neighbor tree searches. `NeighborIndex` in gpucluster/backend/protocols/neighbors.py
// defines the results, and traversal.cuh the launch. With `is_self_query`, the queries are the
// tree's rows and the results are indexed by position.
#include "traversal.cuh"

// Each query's output row is a max-heap during the traversal, and is heap-sorted afterwards.
extern "C" __global__ void __launch_bounds__(TRAVERSAL_LAUNCH_BOUNDS)
    find_k_nearest(QueryContext context, int is_self_query, int k, int* all_rows,
                   double* all_rdists) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    i64 start = (i64)(is_self_query ? traversal.position : traversal.row) * k;
    int* rows = all_rows + start;
    double* rdists = all_rdists + start;
    auto is_worse = [&](i64 i, double rdist, int row) {
      return rdists[i] > rdist || (rdists[i] == rdist && rows[i] > row);
    };
    auto replace_worst = [&](int size, double rdist, int row) {
      i64 hole = 0;
      for (i64 child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && is_worse(child + 1, rdists[child], rows[child]);
        if (!is_worse(child, rdist, row)) break;
        rdists[hole] = rdists[child];
        rows[hole] = rows[child];
      }
      rdists[hole] = rdist;
      rows[hole] = row;
    };
    for (int i = 0; traversal.is_active && i < k; i++) {
      rdists[i] = infinity();
      rows[i] = SENTINEL;
    }
    double worst_rdist = infinity();
    traversal.set_radius(worst_rdist);
    auto visit_row = [&](int index, double rdist) {
      if (rdist > worst_rdist || !is_worse(0, rdist, context.rows.order[index])) return;
      replace_worst(k, rdist, context.rows.order[index]);
      traversal.set_radius(worst_rdist = rdists[0]);
      if (FLOAT64_BOXES) traversal.exact.tie_row = rows[0];
    };
    traversal.traverse<false>(
        1, SENTINEL, [](unsigned, bool) { return true; },
        [](int, unsigned candidates) { return candidates; }, visit_row);
    for (int size = k - 1; traversal.is_active && size > 0; size--) {
      double rdist = rdists[0];
      int row = rows[0];
      replace_worst(size, rdists[size], rows[size]);
      rdists[size] = rdist;
      rows[size] = row;
    }
  });
}

constexpr int COLLECT_CAPACITY = 64;

// An rdist and the total weight within it.
struct RadiusProbe {
  double rdist;
  i64 weight;
};

// Collect the smallest distinct rdists in (low.rdist, high], until the total weight reaches `k` or
// the list is full. Return the largest, and set `earlier` to an estimate at the first quartile.
__device__ inline RadiusProbe collect_rdists(Traversal& traversal, const i64* prefix_sums, i64 k,
                                             RadiusProbe low, double high, RadiusProbe& earlier) {
  double rdists[COLLECT_CAPACITY];
  int weights[COLLECT_CAPACITY];
  int size = 0;
  i64 total_weight = low.weight;
  rdists[0] = weights[0] = 0;  // never read; avoids a compiler warning
  traversal.set_radius(high);
  if (low.weight) traversal.set_inner_radius(low.rdist);
  auto visit_row = [&](int index, double rdist) {
    if (rdist <= low.rdist || rdist > high) return;
    int weight = prefix_sums ? prefix_sums[index + 1] - prefix_sums[index] : 1;
    int slot = size;
    while (slot > 0 && rdists[slot - 1] >= rdist) slot--;
    if (slot < size && rdists[slot] == rdist) {
      weights[slot] += weight;
    } else {
      if (size == COLLECT_CAPACITY) total_weight -= weights[--size];
      for (int i = size++; i > slot; i--) {
        rdists[i] = rdists[i - 1];
        weights[i] = weights[i - 1];
      }
      rdists[slot] = rdist;
      weights[slot] = weight;
    }
    for (total_weight += weight; total_weight - weights[size - 1] >= k;)
      total_weight -= weights[--size];
    if ((total_weight >= k || size == COLLECT_CAPACITY) && rdists[size - 1] < high)
      traversal.set_radius(high = rdists[size - 1]);
    if (total_weight >= k) traversal.exact.tie_row = -1;  // further ties change nothing
  };
  traversal.traverse<true>(
      1, SENTINEL, [](unsigned, bool is_contained) { return !is_contained; },
      [&](int first, unsigned candidates) {
        return candidates & ~traversal.mask_contained_columns(first);
      },
      visit_row);
  if (!size) return low;
  earlier = {rdists[size / 4], low.weight + (total_weight - low.weight) / 4};
  return {rdists[size - 1], total_weight};
}

// The bit pattern of a positive float64 approximates an affine function of its logarithm.
__device__ inline double approx_log(double value) { return __double_as_longlong(value); }

// Estimate the rdist in [low, high] that contains `weight`, assuming that weight follows a power
// law of rdist.
__device__ inline double interpolate_rdist(RadiusProbe a, RadiusProbe b, i64 weight, double low,
                                           double high, bool bisects) {
  double slope =
      (approx_log(b.rdist) - approx_log(a.rdist)) / (approx_log(b.weight) - approx_log(a.weight));
  double bits = approx_log(b.rdist) + (approx_log(weight) - approx_log(b.weight)) * slope;
  if (bisects || !(approx_log(low) < bits && bits < approx_log(high)))
    bits = high < infinity() ? (approx_log(low) + approx_log(high)) / 2 : approx_log(4 * low);
  return fmin(fmax(__longlong_as_double((i64)bits), low), high);
}

// Counting passes narrow the bracket [low, high] until one collection covers the remainder. Each
// collection increases low.weight, so the estimates affect only the speed. `prefix_sums` are those
// of the row counts; null means all 1.
extern "C" __global__ void __launch_bounds__(LOW_OCCUPANCY_LAUNCH_BOUNDS)
    compute_kth_rdists(QueryContext context, int is_self_query, i64 k, const i64* prefix_sums,
                       double* out) {
  constexpr i64 MAX_WEIGHT = 1ll << 62;
  for_each_query_leaf(context, [&](Traversal& traversal) {
    RadiusProbe low = {-1, 0};
    RadiusProbe high = {infinity(), MAX_WEIGHT};
    RadiusProbe earlier = low;
    RadiusProbe latest = low;
    bool is_pending = traversal.is_active;
    for (int pass = 0; !traversal.is_aborted() && __ballot_sync(FULL_WARP_MASK, is_pending);
         pass++) {
      bool needs_count = is_pending && k - low.weight > COLLECT_CAPACITY;
      needs_count = needs_count && high.weight - low.weight > COLLECT_CAPACITY;
      bool is_counting_pass =
          __ballot_sync(FULL_WARP_MASK, needs_count) && pass > 0 && (pass < 10 || pass % 4 != 2);
      traversal.is_active = is_counting_pass ? needs_count : is_pending;
      if (is_counting_pass) {
        double rdist = interpolate_rdist(earlier, latest, k - COLLECT_CAPACITY / 2, low.rdist,
                                         high.rdist, pass > 10 && pass % 2);
        i64 weight = traversal.sum_weights(rdist, prefix_sums, MAX_WEIGHT);
        if (needs_count) {
          earlier = latest;
          (weight < k ? low : high) = latest = {rdist, weight};
        }
      } else {
        low = latest = collect_rdists(traversal, prefix_sums, k, low, high.rdist, earlier);
        if (is_pending && low.weight >= k) {
          out[is_self_query ? traversal.position : traversal.row] = low.rdist;
          is_pending = false;
        }
      }
    }
  });
}
