#include "sequences.h"

#include <algorithm>
#include <numeric>

#include "image.h"

namespace raydl {
namespace {

constexpr int32_t kNone = -1;

// `derive(key, turn) >> 34` of raydl/core/randomness.py.
uint32_t pick(uint64_t key, uint64_t turn) {
  uint64_t value = key + (turn + 1) * 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return uint32_t((value ^ (value >> 31)) >> 34);
}

}  // namespace

Playback play_sequences(const std::vector<int32_t>& lengths, int32_t positions, uint64_t key,
                        bool shuffle, int64_t steps) {
  require(positions > 0 && size_t(positions) <= lengths.size() && lengths.size() <= INT32_MAX,
          "there must be a sequence for each position");
  const auto [shortest, longest] = std::minmax_element(lengths.begin(), lengths.end());
  require(*shortest > 0, "a sequence is empty");

  Playback state;
  auto& [unplayed, played, pass, playing, began, chosen_in, turns] = state;
  unplayed.resize(lengths.size());
  std::iota(unplayed.rbegin(), unplayed.rend(), 0);
  playing.assign(positions, kNone);
  began = chosen_in = turns = std::vector<int64_t>(positions);

  // A ring of queues, one a step, of the positions that come free then. Each queue is a linked
  // list in `next`, whose first `ring` entries are the heads.
  size_t ring = 1;
  while (ring <= size_t(*longest)) ring *= 2;
  std::vector<int64_t> next(ring + positions, kNone), tails(ring);
  std::iota(tails.begin(), tails.end(), 0);
  const auto free_at = [&](int64_t step, int64_t position) {
    int64_t& tail = tails[step & (ring - 1)];
    next[tail] = position, tail = ring + position, next[tail] = kNone;
  };
  for (int32_t position = 0; position < positions; ++position) free_at(0, position);

  for (int64_t step = 0, turn = 0; step < steps; ++step) {
    const size_t queue = step & (ring - 1);
    for (int64_t position = next[queue], after; position != kNone; position = after, ++turn) {
      after = next[ring + position];
      const int32_t ended = int32_t(playing[position]);
      int32_t chosen = ended;
      if (unplayed.empty()) {
        unplayed.assign(played.rbegin(), played.rend());
        played.clear(), ++pass;
      }
      if (const uint32_t count = uint32_t(unplayed.size())) {
        int32_t& place = unplayed[shuffle ? pick(key, turn) % count : count - 1];
        chosen = place, place = unplayed.back();
        unplayed.pop_back();
        if (chosen_in[position] < pass && shuffle) {
          unplayed.push_back(ended);
        } else if (step) {
          played.push_back(ended);
        }
      }
      playing[position] = chosen, began[position] = step;
      chosen_in[position] = pass, turns[position] = turn;
      free_at(step + lengths.at(chosen), position);
    }
    next[queue] = kNone, tails[queue] = queue;
  }
  return state;
}

}  // namespace raydl
