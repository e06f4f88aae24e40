#include "clouds.h"

#include <algorithm>

namespace raydl {

void move_points(Cloud cloud, const std::array<float, 12>& matrix, float* out) {
  const std::array<float, 12> m = matrix;  // So that writing to `out` cannot change it.
  std::copy_n(cloud.values, cloud.rows * cloud.columns, out);
  for (size_t row = 0; row < cloud.rows; ++row, out += cloud.columns) {
    const float x = out[0], y = out[1], z = out[2];
    out[0] = m[0] * x + m[1] * y + m[3];
    out[1] = m[4] * x + m[5] * y + m[7];
    out[2] = m[10] * z + m[11];
  }
}

void find_inside(Cloud cloud, const std::vector<float>& low, const std::vector<float>& high,
                 bool* is_inside) {
  const size_t last = low.size() - 1;  // Without limits for z, y is tested twice.
  const float x0 = low[0], y0 = low[1], z0 = low[last], x1 = high[0], y1 = high[1], z1 = high[last];
  const float* point = cloud.values;
  for (size_t row = 0; row < cloud.rows; ++row, point += cloud.columns) {
    const float x = point[0], y = point[1], z = point[last];
    is_inside[row] = (x >= x0) & (x < x1) & (y >= y0) & (y < y1) & (z >= z0) & (z < z1);
  }
}

void keep_points(Cloud cloud, const bool* is_kept, float* out) {
  // Neighbours in a sweep mostly stay or go together, so whole runs are copied.
  const bool* end = is_kept + cloud.rows;
  for (const bool* start = std::find(is_kept, end, true); start != end;) {
    const bool* stop = std::find(start, end, false);
    const float* first = cloud.values + (start - is_kept) * cloud.columns;
    out = std::copy_n(first, (stop - start) * cloud.columns, out);
    start = std::find(stop, end, true);
  }
}

}  // namespace raydl
