// Finds the chunk of each row. Its twin is NumPy's `searchsorted`, in raydl/data/chunks.py.
#pragma once

#include <cstddef>
#include <cstdint>

namespace raydl {

// For each index, how many of the ascending `ends` it has reached.
void find_chunks(const int64_t* ends, size_t end_count, const int64_t* indices, size_t count,
                 int64_t* chunks);

}  // namespace raydl
