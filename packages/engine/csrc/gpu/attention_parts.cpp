#include "gpu/attention_parts.h"

#include <algorithm>

namespace mk::gpu {
namespace {

constexpr int kShortestPart = 128;  // positions; with fewer, a merge costs more than it saves
constexpr int kEnoughParts = 512;   // about as many blocks as a large GPU runs at once
constexpr int kMostCuts = 128;      // of a tile, as one wave goes through them to merge them
constexpr size_t kMostPartialLines = 2048, kMostPartialBytes = 16 << 20;

}  // namespace

AttentionParts::AttentionParts(const mk_op& op, int max_rows)
    : kv_heads_(op.b.width / op.head_size),
      group_(op.a.width / op.b.width),
      head_size_(op.head_size),
      window_(op.window),
      most_lines_(int(std::min({kMostPartialLines, size_t(max_rows) * kMostCuts,
                                kMostPartialBytes / sizeof(float) / line_floats()}))) {
  // Each part has a line or a row to itself, but for those that divide one row's heads.
  const int parts = max_rows + most_lines_;
  few.reserve(parts);
  many.reserve(size_t(parts) * ceil_div(group_, kManyQueries));
  merges.reserve(max_rows);
  tiles_.reserve(max_rows);
}

bool AttentionParts::suits(const mk_op& op) const {
  return op.head_size == head_size_ && op.b.width == kv_heads_ * head_size_ &&
         op.a.width == op.b.width * group_ && op.window == window_;
}

void AttentionParts::make_tiles(const mk_row* rows, int row_count) {
  // A row with ancestors takes two lines in order to share its context.
  auto shares = [&](const mk_row& row) {
    return !row.ancestor_count || (row.context >= kShortestPart && 2 * row_count <= most_lines_);
  };
  tiles_.clear();
  for (int first = 0, end = 1; first < row_count; first = end++) {
    Tile tile{first, 1, span_of(rows[first], window_), rows[first].context, false};
    for (; end < row_count && (tile.rows + 1) * group_ <= kManyQueries; end++, tile.rows++) {
      const mk_row& row = rows[end];
      if (row.pages != rows[first].pages || !shares(row) || !shares(rows[first])) break;
      tile.span.begin = std::min(tile.span.begin, span_of(row, window_).begin);
      tile.span.end = tile.context = std::max(tile.context, row.context);
      tile.tails |= row.ancestor_count || rows[first].ancestor_count;
    }
    tiles_.push_back(tile);
  }
}

// A block of many queries takes twice the room on a GPU, so half as many fill it.
int64_t AttentionParts::length_for(const Tile& tile, int64_t length) const {
  return tile.rows * group_ > kFewQueries ? 2 * length : length;
}

// None, if no row's window reaches back past its ancestors.
int AttentionParts::cuts(const Tile& tile, int64_t length) const {
  const int64_t positions = std::max(tile.span.end - tile.span.begin, 0);
  return int(ceil_div(positions, length_for(tile, length)));
}

int AttentionParts::lines_per_row(const Tile& tile, int64_t length) const {
  const int count = cuts(tile, length);
  return tile.tails ? count + 1 : count > 1 ? count : 0;
}

int64_t AttentionParts::part_length() const {
  int64_t total = 0, longest = 0;
  for (const Tile& tile : tiles_) {
    const int64_t positions = std::max(tile.span.end - tile.span.begin, 0);
    total += positions * kv_heads_ * ceil_div(group_, kManyQueries);
    longest = std::max(longest, positions);
  }
  const int64_t even = std::max({total / kEnoughParts, longest / kMostCuts, int64_t{1}});
  for (int64_t length = round_up<int64_t>(even, kShortestPart);; length *= 2) {
    int64_t lines = 0;
    for (const Tile& tile : tiles_) lines += tile.rows * lines_per_row(tile, length);
    if (lines <= most_lines_) return length;
  }
}

// Only a part of one row can have too many queries, so all that it is divided into have its line.
void AttentionParts::add(AttentionPart part) {
  if (part.queries <= kFewQueries) return few.push_back(part);
  for (int left = part.queries; left > 0; left -= kManyQueries, part.first_query += kManyQueries) {
    part.queries = std::min(left, kManyQueries);
    many.push_back(part);
  }
}

void AttentionParts::divide(const mk_row* rows, int row_count) {
  few.clear();
  many.clear();
  merges.clear();
  make_tiles(rows, row_count);
  const int64_t length = part_length();
  int line = 0;
  // A prompt's last rows see the most, so their blocks start first.
  for (auto tile = tiles_.rbegin(); tile != tiles_.rend(); ++tile) {
    const int count = cuts(*tile, length), lines = lines_per_row(*tile, length);
    const int64_t stride = length_for(*tile, length);
    const mk_row& first = rows[tile->first_row];
    for (int i = 0; i < count; i++) {
      const int64_t begin = tile->span.begin + i * stride;
      const Span span{int(begin), int(std::min<int64_t>(begin + stride, tile->span.end))};
      add({tile->first_row * group_, tile->rows * group_, span, first.pages, tile->context,
           first.ancestors, lines ? line + i : MK_NONE, lines});
    }
    for (int i = tile->first_row; lines && i < tile->first_row + tile->rows; i++, line += lines) {
      const mk_row& row = rows[i];
      const bool tail = tile->tails && row.ancestor_count;
      merges.push_back({i, line, count + tail});
      if (!tail) continue;
      const Span seen = span_of(row, window_), span{std::max(seen.begin, row.context), seen.end};
      add({i * group_, group_, span, row.pages, row.context, row.ancestors, line + count, lines});
    }
  }
}

}  // namespace mk::gpu
