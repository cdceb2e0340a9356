// Reduction of a block of pairwise distances to the linkages between clusters.
#include "linkage_matrix.cuh"

// Launch: one thread per row segment and column.
extern "C" __global__ void reduce_rows(const double* distances, ClusterSegments segments,
                                       SegmentRange rows, i64 width, int complete_linkage,
                                       double* row_sums) {
  for (i64 element = get_thread_index(); element < (rows.segment_stop - rows.segment_start) * width;
       element += get_thread_count()) {
    i64 segment = rows.segment_start + element / width;
    i64 end = min(segments.offsets[segment + 1], rows.row_stop);
    const double* column = distances + element % width;
    double total = 0;
    for (i64 i = max(segments.offsets[segment], rows.row_start); i < end; i++)
      total = accumulate_linkage(total, column[(i - rows.row_start) * width], segments.weights[i],
                                 complete_linkage);
    row_sums[element] = total;
  }
}

// Launch: one thread per pair of segments.
extern "C" __global__ void reduce_columns(const double* row_sums, ClusterSegments segments,
                                          SegmentRange rows, SegmentRange columns,
                                          int complete_linkage, double* out, i64 pitch) {
  i64 segment_count = columns.segment_stop - columns.segment_start;
  i64 width = columns.row_stop - columns.row_start;
  for (i64 index = get_thread_index();
       index < (rows.segment_stop - rows.segment_start) * segment_count;
       index += get_thread_count()) {
    i64 row = index / segment_count;
    i64 other = columns.segment_start + index % segment_count;
    i64 end = min(segments.offsets[other + 1], columns.row_stop);
    double* element = out + (rows.segment_start + row - rows.base_segment) * pitch +
                      (other - columns.base_segment);
    double total = *element;
    for (i64 j = max(segments.offsets[other], columns.row_start); j < end; j++)
      total = accumulate_linkage(total, row_sums[row * width + (j - columns.row_start)],
                                 segments.weights[j], complete_linkage);
    *element = total;
  }
}
