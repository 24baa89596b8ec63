// How the host divides a step's attention among blocks.
//
// Neighbouring rows with one page table form a tile, whose queries share each read of the cache. A
// tile's positions are cut into parts until there are enough to fill a GPU. A row with several
// parts leaves a line of partial results for each, and those are merged in a fixed order. Nothing
// here depends on the device, so a stand-in takes the paths that a GPU takes.
#pragma once

#include <vector>

#include "plan/visibility.h"

namespace mk::gpu {

// The most queries in a part, for the kernel that memory bounds and the one that arithmetic does.
constexpr int kFewQueries = 8, kManyQueries = 64;

// What a block does for one key-value head. Query q is of row q / group, and the (q % group)th of
// the heads that share those keys.
struct AttentionPart {
  int first_query, queries;
  Span span;  // never empty
  // As in a row. Only a part of one row has positions past `context`.
  int pages, context, ancestors;
  // The line for the first row's partial results, or MK_NONE if they are final.
  int line, lines_per_row;
};

struct AttentionMerge {
  int row, line, lines;
};

// The parts of all the layers that have one shape.
class AttentionParts {
 public:
  AttentionParts(const mk_op& op, int max_rows);

  bool suits(const mk_op& op) const;
  void divide(const mk_row* rows, int row_count);

  // For each head, a line has values weighted by 2^(score - peak), in whole fours. Then come the
  // peak, the weights' sum and two spare floats.
  static MK_ANYWHERE int floats_per_head(int head_size) { return round_up(head_size, 4) + 4; }
  size_t partial_floats() const { return line_floats() * most_lines_; }

  std::vector<AttentionPart> few, many;  // by their number of queries
  std::vector<AttentionMerge> merges;

 private:
  struct Tile {
    int first_row, rows;
    Span span;
    int context;
    bool tails;  // whether `span` leaves out ancestors, which then are a part for each row
  };

  size_t line_floats() const { return size_t(kv_heads_) * group_ * floats_per_head(head_size_); }
  void make_tiles(const mk_row* rows, int row_count);
  int64_t part_length() const;
  int64_t length_for(const Tile& tile, int64_t length) const;
  int cuts(const Tile& tile, int64_t length) const;
  int lines_per_row(const Tile& tile, int64_t length) const;
  void add(AttentionPart part);

  int kv_heads_, group_, head_size_, window_, most_lines_;
  std::vector<Tile> tiles_;
};

}  // namespace mk::gpu
