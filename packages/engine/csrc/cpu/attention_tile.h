// Attention of a tile of queries that read the same keys and values.
//
// Logical positions are cut into fixed segments. A query's softmax is taken over each segment
// alone, and the results are merged in order. Positions that it does not see weigh exactly zero.
// So its result is the same in any tile, and whether or not segments go to different threads.
#pragma once

#include "cpu/workspace.h"
#include "plan/visibility.h"

namespace mk {

constexpr int kSegment = 256;
constexpr int kTileQueries = 96;

// Queries [first, first + count) of one key-value head. Query q is row q / group of the step, and
// the (q % group)th of the heads that share those keys.
struct Tile {
  int head, first, count;
  int first_segment, end_segment;
};

// For each query: values weighted by 2^(score - peak), padded to whole panels; peak; the weights'
// sum.
struct Partials {
  float* first;
  int head_size;

  static constexpr size_t stride(int head_size) { return round_up(head_size, kPanel) + 16; }
  float* values(int query) const { return first + query * stride(head_size); }
  float& peak(int query) const { return values(query + 1)[-2]; }
  float& sum(int query) const { return values(query + 1)[-1]; }
  Partials after(size_t queries) const { return {first + queries * stride(head_size), head_size}; }
};

struct AttentionScratch {
  static constexpr int kTreePages = MK_MAX_ANCESTORS / kPage + 1;
  using Results = float[kTileQueries * Partials::stride(MK_MAX_HEAD_SIZE)];

  alignas(kLineBytes) float queries[kTileQueries * MK_MAX_HEAD_SIZE];
  alignas(kLineBytes) float scores[kTileQueries][kSegment + 16];
  alignas(kLineBytes) float spare[MK_MAX_HEAD_SIZE * kPanel];
  alignas(kLineBytes) Results merged, segment;
  alignas(kLineBytes) char tree[kTreePages][sheet_bytes(MK_MAX_HEAD_SIZE, sizeof(float))];
};

// T is the cache's element type.
template <class T>
class TileAttention {
 public:
  TileAttention(const Workspace& work, const mk_op& op, const CacheLayer& layer, const Tile& tile,
                AttentionScratch& scratch);
  // `following` are the keys that this thread is likely to read next.
  void attend(int segment, Partials results, const T* following) const;

 private:
  Sheet<T> sheet(int page) const;
  void gather_tree();
  void weigh(int query, int base, int first_page, int end_page, Partials results) const;

  const CacheLayer& layer_;
  const Tile& tile_;
  AttentionScratch& scratch_;
  const mk_row& row_;  // the first; the others share its page table
  const int32_t* indices_;
  float cap_;
  int first_tree_page_;
  int begins_[kTileQueries], ends_[kTileQueries];
};

// Adds a later segment's results to `merged`.
void merge(Partials merged, Partials later, int queries);

}  // namespace mk
