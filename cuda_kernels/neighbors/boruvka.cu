// One Boruvka step: the minimum outgoing edge of each component. `create_min_edge_finder` in
// gpucluster/backend/protocols/neighbors.py defines edges and their order. The kernels run in file
// order.
//
// Races: a component's bound is always the rdist of one of its edges, and traversals prune only
//   larger rdists. Under any schedule, every row that has a minimum edge of its component therefore
//   finds it.
#include "traversal.cuh"

// Rdists are non-negative, so they sort like their bits.
struct BoruvkaState {
  const int* components;
  const double* core_rdists;  // null means 0
  double* rdists;             // of each row's minimum edge; a lower bound if it has no neighbor
  int* neighbors;             // -1: none
  u64* bounds;                // per component, the minimum rdist so far
  u64* edge_keys;             // per component, the lowest row pair among edges of that rdist
};

__device__ inline double get_core_rdist(const BoruvkaState& state, int index) {
  return state.core_rdists ? state.core_rdists[index] : 0.0;
}

__device__ inline void atomic_min(u64* address, u64 value) {
  if (value < *address) atomicMin(address, value);
}

__device__ inline u64 encode_edge(int a, int b) { return (u64)min(a, b) << 32 | max(a, b); }

// Bound each component by its stored edges that are still outgoing, and by the edges between
// adjacent positions.
// Launch: one thread per row.
// Needs: all bits of state.bounds set.
extern "C" __global__ void init_component_bounds(BoruvkaState state, RowView rows,
                                                 const int* order) {
  for (i64 i = get_thread_index(); i < rows.n_samples; i += get_thread_count()) {
    int component = state.components[i];
    int neighbor = state.neighbors[i];
    if (neighbor >= 0 && state.components[neighbor] == component)
      state.neighbors[i] = neighbor = -1;
    if (neighbor >= 0) atomic_min(state.bounds + component, __double_as_longlong(state.rdists[i]));
    if (i == 0 || state.components[i - 1] == component) continue;
    double rdist = fmax(get_core_rdist(state, i), get_core_rdist(state, i - 1));
    rdist = fmax(rdist, compute_exact_rdist<DISTANCE_OP>(rows, order[i], rows, order[i - 1]));
    atomic_min(state.bounds + component, __double_as_longlong(rdist));
    atomic_min(state.bounds + state.components[i - 1], __double_as_longlong(rdist));
  }
}

// Both ranges are tables from node_ranges.cu; `core_rdist_ranges` holds the upper 32 bits.
extern "C" __global__ void __launch_bounds__(TRAVERSAL_LAUNCH_BOUNDS)
    find_min_edges(QueryContext context, BoruvkaState state, const void* component_ranges,
                   const void* core_rdist_ranges) {
  for_each_query_leaf(context, [&](Traversal& traversal) {
    int position = min(traversal.position, context.rows.source.n_samples - 1);
    int component = state.components[position];
    int neighbor = -1;
    double core_rdist = get_core_rdist(state, position);
    double lower_bound = fmax(core_rdist, traversal.is_active ? state.rdists[position] : 0.0);
    double best = infinity();
    double bound = infinity();
    auto tighten_bound = [&](double rdist) {
      if (rdist < bound) traversal.set_radius(bound = rdist);
      if (bound < lower_bound) traversal.stop();
    };
    auto load_component_bound = [&] {
      return __longlong_as_double(((volatile u64*)state.bounds)[component]);
    };
    tighten_bound(load_component_bound());
    traversal.is_active =
        traversal.is_active && state.neighbors[position] < 0 && lower_bound <= bound;
    if (!__ballot_sync(FULL_WARP_MASK, traversal.is_active)) return;
    traversal.traverse<false>(
        1, SENTINEL,
        [&](unsigned node, bool) {
          NodeRange components = ((const NodeRange*)component_ranges)[node];
          if (components.is_single() && components.min_value == component) return false;
          return !state.core_rdists || ((const NodeRange*)core_rdist_ranges)[node].min_value <=
                                           __double_as_longlong(bound) >> 32;
        },
        [&](int first, unsigned candidates) {
          tighten_bound(load_component_bound());
          return filter_columns(first, candidates, [&](int index) {
            return state.components[index] != component && get_core_rdist(state, index) <= bound;
          });
        },
        [&](int index, double rdist) {
          rdist = fmax(fmax(rdist, core_rdist), get_core_rdist(state, index));
          if (rdist > bound ||
              (rdist == best && context.rows.order[index] > context.rows.order[neighbor]))
            return;
          if (rdist < bound) atomicMin(state.bounds + component, (u64)__double_as_longlong(rdist));
          neighbor = index;
          tighten_bound(best = rdist);
          if (FLOAT64_BOXES) traversal.exact.tie_row = context.rows.order[index];
        });
    if (traversal.is_active) {
      state.rdists[position] = fmax(lower_bound, bound);
      state.neighbors[position] = best == bound ? neighbor : -1;
    }
  });
}

__device__ inline bool is_min_edge(const BoruvkaState& state, i64 i) {
  return state.neighbors[i] >= 0 &&
         __double_as_longlong(state.rdists[i]) == state.bounds[state.components[i]];
}

// Launch: one thread per row.
// Needs: all bits of state.edge_keys set.
extern "C" __global__ void select_component_edges(BoruvkaState state, const int* order, int n) {
  for (i64 i = get_thread_index(); i < n; i += get_thread_count())
    if (is_min_edge(state, i))
      atomic_min(state.edge_keys + state.components[i],
                 encode_edge(order[i], order[state.neighbors[i]]));
}

// List the rows whose edge was selected.
// Launch: one thread per row.
// Needs: *count zeroed.
extern "C" __global__ void compact_selected_edges(BoruvkaState state, const int* order, int n,
                                                  int* list, int* count) {
  for (i64 i = get_thread_index(); i - get_lane_index() < n; i += get_thread_count()) {
    bool is_selected = i < n && is_min_edge(state, i);
    if (is_selected) {
      int neighbor = state.neighbors[i];
      u64 pair = encode_edge(order[i], order[neighbor]);
      is_selected = pair == state.edge_keys[state.components[i]] &&
                    (i < neighbor || pair != state.edge_keys[state.components[neighbor]]);
    }
    warp_append(list, count, (int)i, is_selected);
  }
}
