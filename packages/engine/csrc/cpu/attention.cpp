// The attention operation: stores the step's keys and values, then shares tiles out to threads.
#include <type_traits>

#include "cpu/attention_tile.h"
#include "plan/checks.h"

namespace mk {
namespace {

template <class T>
class Attention {
 public:
  Attention(const Workspace& work, const mk_op& op, const CacheLayer& layer)
      : work_(work), op_(op), layer_(layer), group_(op.a.width / op.b.width) {}

  void run() {
    store_rows();
    make_tiles();
    size_t parts = 0, queries = 0;
    for (const Tile& tile : tiles_) {
      parts += segments(tile);
      queries += size_t(segments(tile)) * tile.count;
    }
    const bool too_few = tiles_.size() < 8u * work_.pool->threads() && parts > tiles_.size();
    const bool fits = queries * Partials::stride(op_.head_size) * sizeof(float) <= kPartialsBytes;
    too_few && fits && work_.pool->threads() > 1 ? attend_by_segment() : attend_by_tile();
  }

 private:
  static int segments(const Tile& tile) { return tile.end_segment - tile.first_segment; }

  void store_rows() const {
    const Lines keys = work_.lines(op_.b), values = work_.lines(op_.c);
    const int count = work_.row_count(), runs = ceil_div(count, kPage);
    std::atomic<bool> misfit{false};
    work_.pool->run(layer_.heads * runs, [&](int item, int) {
      const int head = item / runs, first = item % runs * kPage, at = head * op_.head_size;
      for (int row = first; row < std::min(count, first + kPage); row++) {
        const int slot = work_.rows[row]->slot;
        const Sheet<T> sheet = layer_.sheet<T>(slot / kPage, head);
        // A key touches every line of its panel. Loads overlap their misses; stores do not.
        if (row == first || slot != work_.rows[row - 1]->slot + 1) {
          prefetch(sheet.keys(), op_.head_size * kPage * sizeof(T));
        }
        if (!sheet.write(slot % kPage, keys[row] + at, values[row] + at)) misfit = true;
      }
    });
    if (misfit) fail_for_misfit(std::is_same_v<T, Half>);
  }

  // Neighbouring rows share a tile while they continue one sequence.
  bool continues(int index) const {
    const mk_row &before = *work_.rows[index - 1], &row = *work_.rows[index];
    return row.pages == before.pages && row.context == before.context + 1 && !row.ancestor_count &&
           !before.ancestor_count;
  }

  void make_tiles() {
    const int count = work_.row_count();
    for (int head = 0; head < layer_.heads; head++) {
      for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && continues(end)) end++;
        for (int query = first * group_; query < end * group_; query += kTileQueries) {
          const int size = std::min(kTileQueries, end * group_ - query);
          const Span oldest = span_of(*work_.rows[query / group_], op_.window);
          const Span newest = span_of(*work_.rows[(query + size - 1) / group_], op_.window);
          tiles_.push_back(
              {head, query, size, oldest.begin / kSegment, ceil_div(newest.end, kSegment)});
        }
      }
    }
  }

  // The first keys of the segment, or else of the tile, that comes after this one.
  const T* keys_after(const Tile& tile, int segment) const {
    const bool within = segment + 1 < tile.end_segment;
    const Tile& next = within || &tile == &tiles_.back() ? tile : (&tile)[1];
    const mk_row& row = *work_.rows[next.first / group_];
    const int position = within ? (segment + 1) * kSegment : span_of(row, op_.window).begin;
    const int page = position < row.context ? work_.step->indices[row.pages + position / kPage]
                                            : row.slot / kPage;
    return layer_.sheet<T>(page, next.head).keys();
  }

  void attend_by_tile() const {
    work_.pool->run(int(tiles_.size()), [&](int item, int thread) {
      const Tile& tile = tiles_[item];
      auto& scratch = work_.scratch<AttentionScratch>(thread);
      const TileAttention<T> attention(work_, op_, layer_, tile, scratch);
      const Partials merged{scratch.merged, op_.head_size}, later{scratch.segment, op_.head_size};
      attention.attend(tile.first_segment, merged, keys_after(tile, tile.first_segment));
      for (int segment = tile.first_segment + 1; segment < tile.end_segment; segment++) {
        attention.attend(segment, later, keys_after(tile, segment));
        merge(merged, later, tile.count);
      }
      write(tile, merged);
    });
  }

  // With few tiles, as in decoding one sequence, each segment is an item of its own.
  void attend_by_segment() const {
    struct Part {
      const Tile* tile;
      int segment;
      Partials results;
    };
    std::vector<Part> parts;
    std::vector<Partials> firsts;
    Partials next{work_.partials.as<float>(), op_.head_size};
    for (const Tile& tile : tiles_) {
      firsts.push_back(next);
      for (int segment = tile.first_segment; segment < tile.end_segment; segment++) {
        parts.push_back({&tile, segment, next});
        next = next.after(tile.count);
      }
    }
    work_.pool->run(int(parts.size()), [&](int item, int thread) {
      const Part& part = parts[item];
      TileAttention<T>(work_, op_, layer_, *part.tile, work_.scratch<AttentionScratch>(thread))
          .attend(part.segment, part.results, keys_after(*part.tile, part.segment));
    });
    work_.pool->run(int(tiles_.size()), [&](int item, int) {
      const Tile& tile = tiles_[item];
      for (int i = 1; i < segments(tile); i++) {
        merge(firsts[item], firsts[item].after(size_t(i) * tile.count), tile.count);
      }
      write(tile, firsts[item]);
    });
  }

  void write(const Tile& tile, Partials merged) const {
    const int size = op_.head_size;
    for (int q = 0; q < tile.count; q++) {
      const int row = (tile.first + q) / group_,
                head = tile.head * group_ + (tile.first + q) % group_;
      float* out = work_.lines(op_.out)[row] + head * size;
      const float *values = merged.values(q), inverse = 1 / merged.sum(q);
      for (int i = 0; i < size; i++) out[i] = values[i] * inverse;
    }
  }

  const Workspace& work_;
  const mk_op& op_;
  const CacheLayer& layer_;
  const int group_;
  std::vector<Tile> tiles_;
};

}  // namespace

void attention(const Workspace& work, const mk_op& op, const Cache& cache, int layer) {
  cache.with_type(
      [&](auto value) { Attention<decltype(value)>(work, op, cache.layer(layer)).run(); });
}

}  // namespace mk
