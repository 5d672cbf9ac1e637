// The sparse product for one tile of rows, with its entries shared evenly among a block's groups.
#pragma once

#include "block.cuh"

namespace bifurdgl::cuda {

// How one launch divides a hop. Block b takes every `row_blocks`-th tile, for one slice of columns.
template <class R>
struct Plan {
  const Tile* schedule;  // null when nothing is gathered: tiles are then `even_rows` rows each
  const int32_t* col;
  int64_t rows;
  int tiles, even_rows;
  int row_blocks, blocks;  // blocks = row_blocks * slices of columns
  int lanes, batches;
  bool tf32;        // whether a float32 product may round its operands
  bool hurries;     // whether the next launch may start even before the previous one has ended
  bool is_large;    // whether the features are too large for the cache
  bool marked;      // whether `col` has the sign bit set on sources that are seldom read
  R* segment_sums;  // (segments, width)

  // Most launches have one slice, and skip the division.
  BIFURDGL_DEVICE int slice() const { return blocks > row_blocks ? blockIdx.x / row_blocks : 0; }
};

// A block's tiles are numbered by `turn`. The methods that take one are called by every thread.
template <class T, int Width, bool packed>
class Gather {
  using R = Real<T>;

 public:
  static constexpr int rows = Shape<T, Width>::rows;
  using Own = Wides<T, rows>;
  using At = Places<T, rows, packed>;

  const Plan<R>& plan;
  const Team team;
  const Layout<T> layout;
  const int first_tile, turns;
  const int column;  // where this thread's packs lie in their rows

  BIFURDGL_DEVICE Gather(const Sum<T>& sum, const Plan<R>& plan, int operands)
      : Gather(sum, plan, operands, Width == sliced ? plan.slice() : 0) {}

  template <class Item>
  BIFURDGL_DEVICE Item& shared(int offset) const {
    return *reinterpret_cast<Item*>(memory_ + offset);
  }
  BIFURDGL_DEVICE Header<R>& header() const { return shared<Header<R>>(0); }
  BIFURDGL_DEVICE Tile& tile(int turn) const { return header().tiles[turn & 3]; }
  BIFURDGL_DEVICE SharedRows<Wide<T>> result() const {
    return {memory_ + layout.result, layout.wide_row};
  }
  BIFURDGL_DEVICE SharedRows<Pack<T>> operand(int index) const {
    return {memory_ + layout.operands + index * tile_rows * layout.operand_row, layout.operand_row};
  }
  // This thread's pack of the row that starts at `offset`.
  BIFURDGL_DEVICE Wide<T>& pack_at(int offset) const {
    return shared<Wide<T>>(offset + team.lane() * sizeof(Wide<T>));
  }

  // The `index`-th of the rows that this thread's group has in each tile.
  BIFURDGL_DEVICE int row(int index) const { return team.group() + index * team.groups; }

  BIFURDGL_DEVICE At places(int turn, int64_t width) const {
    const int first = tile(turn).row, height = this->height(turn);
    At places;
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      places.of[r] = {int(unsigned(first) + row(r)), column, int(width), row(r) < height};
    }
    return places;
  }

  BIFURDGL_DEVICE At places(int turn) const { return places(turn, sum_.width); }

  BIFURDGL_DEVICE int height(int turn) const { return greatest(tile(turn).rows, 1); }
  BIFURDGL_DEVICE int index(int turn) const { return first_tile + turn * plan.row_blocks; }

  // Sets up what `total` needs, before the first barrier.
  BIFURDGL_DEVICE void begin() const {
    if (team.group() == 0) pack_at(layout.zeros) = {};
    if (int(team.thread) != warp_size % team.threads()) return;
    const R scales[] = {sum_.gathered.scale.value(), scale_of(sum_.added[0]),
                        scale_of(sum_.added[1])};
    header().gathered = scales[0], header().added[0] = scales[1], header().added[1] = scales[2];
  }
  static BIFURDGL_DEVICE R scale_of(const Term<T>& term) {
    return term.data ? term.scale.value() : 0;
  }

  // Starts to copy the tile's record.
  BIFURDGL_DEVICE void request_record(int turn) const {
    if (team.thread != 0 || turn >= turns) return;
    if (plan.schedule) {
      start_copy(&tile(turn), plan.schedule + index(turn));
    } else {
      const int64_t first = int64_t(index(turn)) * plan.even_rows;
      tile(turn) = {int(first), int(least<int64_t>(plan.even_rows, plan.rows - first)), 0, 0};
    }
  }

  // Starts to copy the tile's entries. Its last one repeats, to fill the last batch.
  BIFURDGL_DEVICE void request_entries(int turn) const {
    const Tile own = tile(turn);
    const unsigned slots = own.rows ? batch_count(own) * batch_size : 0,
                   slot = team.thread % batch_size;
    Batch<R>* batch = batches(turn) + team.thread / batch_size;
#pragma unroll 1
    for (unsigned i = team.thread; i < slots; i += team.threads()) {
      const unsigned from = least<unsigned>(own.begin + i, own.end - 1);
      start_copy(batch->col.at + slot, plan.col + from);
      start_copy(batch->value.at + slot, static_cast<const R*>(sum_.matrix.value) + from);
      reinterpret_cast<unsigned char*>(batch->ends.at)[slot] = 0;
      batch += team.threads() / batch_size;
    }
    if (const int row = marked_row(); row >= 0 && row < own.rows && plan.schedule) {
      start_copy(stage(turn).ends + row, sum_.matrix.rowptr + own.row + row + 1);
    }
  }

  // Once the entries have arrived, notes where each row ends and which groups share it.
  BIFURDGL_DEVICE void mark_rows(int turn) const {
    const int row = marked_row();
    if (row < 0 || !plan.schedule) return;
    const Tile own = tile(turn);
    Parts parts{layout.zeros, layout.zeros, 0};
    if (own.rows == 0 && row == 0) parts = {layout.zeros, layout.carries, team.groups};
    if (row < own.rows) {
      // A segment is only a part of its row.
      const int32_t* const ends = stage(turn).ends;
      const int begin = row == 0 ? 0 : ends[row - 1] - own.begin;
      const int last = least(ends[row], own.end) - own.begin - 1;
      if (begin <= last) {
        // Small whole numbers divide exactly in floating point, and much faster.
        const float per_entry = __fdividef(1, float(share(own) * batch_size));
        const int first = int((begin + 0.5f) * per_entry);
        const int count = int((last + 0.5f) * per_entry) - first;
        parts.last = layout.sums + row * layout.row;
        if (count > 0) parts.first = layout.carries + first * layout.row, parts.count = count;
        auto* const marks = batches(turn)[unsigned(last) / batch_size].ends.at;
        reinterpret_cast<unsigned char*>(marks)[unsigned(last) % batch_size] = row + 1;
      }
    }
    stage(turn).parts[row] = parts;
  }

  // The consecutive batches that a group takes. A hub has none, and a count of -1.
  struct Share {
    const Batch<R>* first;
    int count;
  };
  BIFURDGL_DEVICE Share own_share(int turn) const {
    const Tile own = tile(turn);
    const int first = team.group() * share(own);
    const int count = own.rows ? greatest(least(share(own), batch_count(own) - first), 0) : -1;
    return {batches(turn) + first, column < int(sum_.width) ? count : 0};
  }

  // Asks for the first of a tile's sources that are not in the cache, so that memory stays busy
  // while the block multiplies. Eight lanes share a line of 128 bytes.
  BIFURDGL_DEVICE void fetch_ahead(int turn) const {
    if (!packed || !plan.marked) return;
    const Share own = own_share(turn);
    const T* const line = sum_.gathered.data + (column & -8 * pack_size<T>);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = i < own.count ? own.first[i].col[team.lane() % batch_size] : 0;
      if (col < 0) prefetch(row_address(line, col & 0x7fffffff, uint32_t(sum_.width * sizeof(T))));
    }
  }

  // Computes the parts of the tile's rows.
  BIFURDGL_DEVICE void walk(int turn, Share own) const {
    if (__builtin_expect(own.count > 0 && !(packed && plan.marked), 1)) {
      add_batches<false>(own.first, own.count);
    } else if (packed && own.count > 0) {
      add_batches<packed>(own.first, own.count);
    } else if (own.count < 0) {
      add_segments(tile(turn));
    }
  }

  // This thread's packs of A * gathered.data, after `walk` and a barrier.
  BIFURDGL_DEVICE Own product(int turn) const {
    Own total;
    Parts parts[rows];
    bool is_long = false;
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      parts[r] = stage(turn).parts[Width == narrow ? row(r) % tile_rows : row(r)];
      if (column >= int(sum_.width)) parts[r] = {layout.zeros, layout.zeros, 0};
      total.at[r] = pack_at(parts[r].last);
      add_scaled(total.at[r], R(1), Wide<T>(pack_at(parts[r].first)));
      is_long |= parts[r].count > 1;
    }
    if (is_long) {
#pragma unroll
      for (int r = 0; r < rows; ++r) {
#pragma unroll 2
        for (int i = 1; i < parts[r].count; ++i) {
          add_scaled(total.at[r], R(1), Wide<T>(pack_at(parts[r].first + i * layout.row)));
        }
      }
    }
    return total;
  }

  // Sum's t, where first() gives the first added term. A term whose scale is zero is left out.
  template <class First>
  BIFURDGL_DEVICE Own total(int turn, const At& places, First first) const {
    const Header<R>& scales = header();
    Own t{};
    if (plan.schedule) add_scaled(t, scales.gathered, product(turn));
    if (const R scale = scales.added[0]; scale != 0) add_scaled(t, scale, first());
    if (const R scale = scales.added[1]; scale != 0) {
      add_scaled(t, scale, places.load(sum_.added[1].data));
    }
    return t;
  }

  // This thread's packs of a tile's product.
  BIFURDGL_DEVICE Own own_result() const {
    Own numbers;
#pragma unroll
    for (int r = 0; r < rows; ++r) numbers.at[r] = result()(row(r), team.lane());
    return numbers;
  }

  BIFURDGL_DEVICE void store_result(int turn, T* out, int64_t width) const {
    places(turn, width).store(out, own_result());
  }

 private:
  BIFURDGL_DEVICE Gather(const Sum<T>& sum, const Plan<R>& plan, int operands, int slice)
      : plan(plan),
        team(Shape<T, Width>::team(plan.lanes).joined()),
        layout(team, Width > 0 ? operands : 0, plan.batches),
        first_tile(blockIdx.x - slice * plan.row_blocks),
        turns(held(ceil_div(unsigned(plan.tiles - first_tile), plan.row_blocks))),
        column((slice * team.lanes + team.lane()) * pack_size<T>),
        sum_(sum),
        memory_(shared_memory()) {}

  BIFURDGL_DEVICE Stage& stage(int turn) const {
    return shared<Stage>(layout.stages + (turn & 1) * layout.stage_bytes);
  }
  BIFURDGL_DEVICE Batch<R>* batches(int turn) const {
    return reinterpret_cast<Batch<R>*>(&stage(turn) + 1);
  }
  // The last warp marks the rows, as it is the first to be left without any. Negative for others.
  BIFURDGL_DEVICE int marked_row() const { return int(team.thread) - (team.threads() - tile_rows); }

  static BIFURDGL_DEVICE int batch_count(const Tile& tile) {
    return ceil_div(unsigned(tile.end - tile.begin), batch_size);
  }
  // How many consecutive batches a group takes.
  BIFURDGL_DEVICE int share(const Tile& tile) const {
    return (batch_count(tile) + team.groups - 1) >> (__ffs(team.groups) - 1);
  }

  // Loads run ahead across the ends of rows, so short rows keep as many in flight as long ones.
  template <bool marked>
  BIFURDGL_DEVICE void add_batches(const Batch<R>* batch, int count) const {
    // A pack that comes a number at a time needs more registers while it is under way.
    constexpr int in_flight = packed ? batch_size : batch_size / 2;
    const int width = int(sum_.width);
    const uint32_t row_bytes = width * uint32_t(sizeof(T));
    const T* const source = sum_.gathered.data + column;
    char* const sums = reinterpret_cast<char*>(&pack_at(layout.sums - layout.row));
    Wide<T> partial{};
    const Batch<R>* const end = batch + count;
#pragma unroll 1
    do {
      const auto col = batch->col;
#pragma unroll
      for (int first = 0; first < batch_size; first += in_flight) {
        Pack<T> x[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
          const int32_t node = col[first + i];
          const T* const from = row_address(source, marked ? node & 0x7fffffff : node, row_bytes);
          x[i] = marked && node < 0 ? load_pack<packed, Use::once>(from, 0)
                                    : load_pack<packed, Use::normal>(from, width - column);
        }
        const auto value = batch->value;
        const auto ends = batch->ends;
#pragma unroll
        for (int i = first; i < first + in_flight; ++i) {
          add_scaled(partial, value[i], x[i - first]);
          if (const int ended = __byte_perm(ends[i / 4], 0, 0x4440 + i % 4)) {
            *reinterpret_cast<Wide<T>*>(sums + ended * layout.row) = partial;
            partial = {};
          }
        }
      }
    } while (++batch != end);
    pack_at(layout.carries + team.group() * layout.row) = partial;
  }

  BIFURDGL_DEVICE void add_segments(const Tile& hub) const {
    Wide<T> partial{};
#pragma unroll 2
    for (int segment = hub.begin + team.group(); segment < hub.end; segment += team.groups) {
      const Place<T, packed> place(segment, column, int(sum_.width));
      add_scaled(partial, R(1), place.load_parameter(plan.segment_sums));
    }
    pack_at(layout.carries + team.group() * layout.row) = partial;
  }

  const Sum<T>& sum_;
  char* const memory_;
};

}  // namespace bifurdgl::cuda
