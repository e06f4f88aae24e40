// Bilinear sampling at any points, with the roundings of torch's `grid_sample`.
#pragma once

#include "image.h"

namespace raydl {

// `grid` has an x and a y for each pixel of `out`, from -1 to 1. Outside the image lie zeros.
void sample(const Image<const float>& in, const Image<const float>& grid, const Image<float>& out,
            bool has_fma);

}  // namespace raydl
