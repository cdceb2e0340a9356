// Packing of rows for the approximate pass.
// Launcher constants: INPUT_DTYPE, WORD_TYPE.
#include "pack.cuh"

// `order` lists the rows to pack; null means all rows.
// Launch: packing.lanes threads per row.
// Needs: out.maxima zeroed.
// Cost: one read of the rows, and about ten float64 operations per value.
extern "C" __global__ void pack_rows(RowView X, const int* order, PackingParams packing,
                                     PackedRows out) {
  X.type = INPUT_DTYPE;
  float maxima[2] = {};
  i64 stride = get_thread_count() / packing.lanes;
  for (i64 i = get_thread_index() / packing.lanes; i < out.n_samples; i += stride)
    pack_row(X, order ? order[i] : i, packing, out, i, maxima);
  update_global_maxima(out, maxima);
}
