#include "chunks.h"

#include <algorithm>

namespace raydl {

void find_chunks(const int64_t* ends, size_t end_count, const int64_t* indices, size_t count,
                 int64_t* chunks) {
  // Neighbours mostly lie in one chunk or in two adjacent ones, so it looks there without a branch.
  size_t near = 0;
  int64_t low = 0, middle = 0, high = 0;
  for (size_t n = 0; n < count; ++n) {
    const int64_t index = indices[n];
    if (index < low || index >= high) {
      const size_t found = std::upper_bound(ends, ends + end_count, index) - ends;
      near = found && index < low ? found : std::max<size_t>(found, 1) - 1;
      low = near ? ends[near - 1] : INT64_MIN;
      middle = near < end_count ? ends[near] : INT64_MAX;
      high = near + 1 < end_count ? ends[near + 1] : INT64_MAX;
    }
    chunks[n] = near + (near < end_count && index >= middle);
  }
}

}  // namespace raydl
