// Replays the choices of `samplers.Sequences`. Its twin is `Player` in samplers/sequence_schedule.py.
#pragma once

#include <cstdint>
#include <vector>

namespace raydl {

struct Playback {
  std::vector<int32_t> unplayed, played;
  int64_t pass = 0;
  // For each position of the batch. `turn` counts the choices that were made before its last.
  std::vector<int64_t> playing, began, chosen_in, turn;
};

// The state after the first `steps` steps.
Playback play_sequences(const std::vector<int32_t>& lengths, int32_t positions, uint64_t key,
                        bool shuffle, int64_t steps);

}  // namespace raydl
