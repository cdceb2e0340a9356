// Detection of bitwise identical rows of `width` words.
// Launcher constant: WORD_TYPE (unsigned or unsigned short).
// Launch: `lanes` threads per row, a power of two up to 32.
#include "common.cuh"

// Each word is hashed with its column index, so the order of summation does not matter.
extern "C" __global__ void hash_rows(const void* words, int n, i64 width, int lanes, u64* hashes) {
  int lane = threadIdx.x & (lanes - 1);
  for (i64 i = get_thread_index() / lanes; i < n; i += get_thread_count() / lanes) {
    u64 hash = 0;
    for (i64 f = lane; f < width; f += lanes)
      hash += splitmix64(((const WORD_TYPE*)words)[i * width + f], f + 1);
    hash = group_sum(hash, lanes);
    if (lane == 0) hashes[i] = hash;
  }
}

// `order` is a stable argsort of `hashes`, so a row's first duplicate is the first row in `order`
// with the same hash and the same words. A galloping search finds the start of the equal hashes.
extern "C" __global__ void find_first_duplicates(const void* words, int n, i64 width, int lanes,
                                                 const u64* hashes, const i64* order,
                                                 int* first_duplicates) {
  int lane = threadIdx.x & (lanes - 1);
  for (i64 i = get_thread_index() / lanes; i < n; i += get_thread_count() / lanes) {
    i64 row = order[i];
    i64 first = i;
    auto has_same_hash = [&](i64 index) {
      return index >= 0 && hashes[order[index]] == hashes[row];
    };
    i64 step = 1;
    while (has_same_hash(first - step)) {
      first -= step;
      step *= 2;
    }
    while (step /= 2) first -= has_same_hash(first - step) ? step : 0;
    for (; first < i; first++) {
      const WORD_TYPE* row_words = (const WORD_TYPE*)words + row * width;
      const WORD_TYPE* other_words = (const WORD_TYPE*)words + order[first] * width;
      int differs = 0;
      for (i64 f = lane; f < width; f += lanes) differs |= row_words[f] != other_words[f];
      if (!group_sum(differs, lanes)) break;
    }
    if (lane == 0) first_duplicates[row] = order[first];
  }
}
