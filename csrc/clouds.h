// Work on point clouds, in one pass each. Their twins are in raydl/imaging/scene/clouds.py.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace raydl {

// Dense rows that begin with x, y and z.
struct Cloud {
  const float* values;
  size_t rows, columns;
};

// Copies the rows, and applies the upper three rows of a matrix that keeps z apart from x and y.
void move_points(Cloud cloud, const std::array<float, 12>& matrix, float* out);

// Tells for each row whether its first values have reached `low` and are below `high`.
void find_inside(Cloud cloud, const std::vector<float>& low, const std::vector<float>& high,
                 bool* is_inside);

// Copies the rows that are kept.
void keep_points(Cloud cloud, const bool* is_kept, float* out);

}  // namespace raydl
