// How the CUDA kernels divide a sparse matrix. It is worked out on the host, once for a pattern.
#pragma once

#include <algorithm>
#include <vector>

#include "../calls.h"

namespace bifurdgl::cuda {

inline constexpr int tile_rows = 32;

// `rows` rows from `row` on, whose entries are [begin, end).
//
// The tiles come first and cover every row once. A hub, which is a row too long for a tile, has a
// tile to itself with rows == 0, whose [begin, end) counts segments. The segments follow the tiles,
// and each is a part of one hub's entries, with rows == 1.
struct alignas(16) Tile {
  int32_t row, rows, begin, end;
};

class Tiling {
 public:
  std::vector<Tile> records;
  int32_t segments = 0;
  int32_t longest = 0;  // the most entries in any record

  // The tiles are as even as they can be without giving any multiprocessor one more of them.
  Tiling(const int32_t* rowptr, int32_t rows, int most_entries, int multiprocessors)
      : rowptr_(rowptr), rows_(rows), most_entries_(most_entries) {
    int low = least_budget, high = most_entries_ + tile_rows * row_cost;
    const int64_t tiles = (count(high) + multiprocessors - 1) / multiprocessors * multiprocessors;
    // Products take rows eight at a time, and the tallest tile sets the pace.
    while (most_rows_ > 8 && rows * 9ll < (most_rows_ - 8) * 8 * tiles) {
      most_rows_ -= 8;
    }
    if (count(high) > tiles) most_rows_ = tile_rows;
    while (low < high) {
      const int middle = (low + high) / 2;
      count(middle) <= tiles ? high = middle : low = middle + 1;
    }
    std::vector<Tile> pieces;
    for (int32_t row = 0, end; row < rows; row = end) {
      end = tile_end(row, high);
      const Tile tile{row, end - row, rowptr[row], rowptr[end]};
      records.push_back(tile.end - tile.begin > most_entries_ ? cut(tile, pieces) : noted(tile));
    }
    segments = int32_t(pieces.size());
    records.insert(records.end(), pieces.begin(), pieces.end());
  }

 private:
  // Costs are counted in entries. A tile that costs less than `least_budget` is no quicker.
  static constexpr int row_cost = 2, least_budget = 32;
  static constexpr int segment_entries = 512;

  // A tile has at least one row, whatever that costs.
  int32_t tile_end(int32_t row, int budget) const {
    int32_t rows = 1;
    for (int32_t step = tile_rows / 2; step > 0; step /= 2) {
      if (rows + step > std::min(most_rows_, rows_ - row)) continue;
      const int32_t entries = rowptr_[row + rows + step] - rowptr_[row];
      if (entries <= std::min(most_entries_, budget - (rows + step) * row_cost)) rows += step;
    }
    return row + rows;
  }

  int64_t count(int budget) const {
    int64_t tiles = 0;
    for (int32_t row = 0; row < rows_; row = tile_end(row, budget)) ++tiles;
    return tiles;
  }

  Tile noted(Tile tile) {
    longest = std::max(longest, tile.end - tile.begin);
    return tile;
  }

  Tile cut(Tile hub, std::vector<Tile>& pieces) {
    const auto first = int32_t(pieces.size());
    for (int32_t begin = hub.begin, end; begin < hub.end; begin = end) {
      end = begin + std::min(segment_entries, hub.end - begin);
      pieces.push_back(noted({hub.row, 1, begin, end}));
    }
    return {hub.row, 0, first, int32_t(pieces.size())};
  }

  const int32_t* const rowptr_;
  const int32_t rows_, most_entries_;
  int32_t most_rows_ = tile_rows;
};

}  // namespace bifurdgl::cuda
