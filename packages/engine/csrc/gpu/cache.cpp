#include "gpu/cache.h"

#include <algorithm>
#include <cfloat>

#include "plan/checks.h"

namespace mk::gpu {
namespace {

// A wave stores one head's key or value, a piece to a lane. Grid: waves, rows.
struct StoreHeads {
  static constexpr int kThreads = 128;
  static_assert(MK_MAX_HEAD_SIZE <= 32 * kPiece);
  struct Shared {};

  CacheLayer cache;
  Lines keys, values;
  const mk_row* rows;
  int32_t* misfit;
  int head_size;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int item = block.x() * Block::kWaves + block.wave(), head = item / 2, side = item % 2;
    const int piece = block.lane(), slot = rows[block.y()].slot;
    const bool active = head < cache.heads && piece < cache.pieces;
    const float limit = cache.type == MK_F16 ? kLargestHalf : FLT_MAX;

    Pack<float> quads[2] = {};
    float largest = 0;
    if (active) {
      const float* from = (side ? values[block.y()] : keys[block.y()]) + head * head_size;
      bool fits = true;
      MK_UNROLL for (int i = 0; i < 2; i++) {
        const int at = piece * kPiece + 4 * i;
        quads[i] = load_view(from + at);
        MK_UNROLL for (int j = 0; j < 4; j++) {
          const bool real = at + j < head_size, held = math::fabs(quads[i][j]) <= limit;
          fits &= held || !real;
          quads[i][j] = real && held ? quads[i][j] : 0.f;
          largest = math::fmax(largest, math::fabs(quads[i][j]));
        }
      }
      if (!fits) *misfit = 1;
    }
    largest = block.wave_max(largest);
    if (!active) return;

    char* to = side ? cache.value(slot, head, piece) : cache.key(slot, head, piece);
    if (cache.type == MK_F32) {
      store(to, quads[0]);
      store(to + sizeof quads[0], quads[1]);
    } else if (cache.type == MK_F16) {
      Pack<Half> halves;
      MK_UNROLL for (int i = 0; i < kPiece; i++) halves[i] = to_half(quads[i / 4][i % 4]);
      store(to, halves);
    } else {
      const float inverse = largest > 1e-30f ? 127 / largest : 0.f;
      Pack<int8_t, kPiece> codes;
      MK_UNROLL for (int i = 0; i < kPiece; i++) {
        codes[i] = int8_t(math::rint(quads[i / 4][i % 4] * inverse));
      }
      store(to, codes);
      if (piece == 0) cache.scales_at(slot, head)[side] = largest * (1.f / 127);
    }
  }
};

// A thread has the same 8 bytes of every slot, so it keeps the copies in order with no barrier.
// Grid: a slot's words in one layer, layers of one shape in one slab.
struct CopySlots {
  static constexpr int kThreads = 128, kWordBytes = 8;
  struct Shared {};

  CacheLayer cache;  // the first of the layers
  size_t layer_bytes;
  const int32_t* pairs;
  int64_t count;

  MK_ANYWHERE int words_in_head() const { return cache.sheet_bytes / kPage / kWordBytes; }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int word = block.x() * kThreads + block.thread(), head = word / words_in_head();
    if (head >= cache.heads) return;
    const int byte = word % words_in_head() * kWordBytes, piece = byte / cache.piece_bytes;
    const size_t offset = block.y() * layer_bytes + byte % cache.piece_bytes;
    auto place = [&](int slot) {
      if (piece < cache.pieces) return cache.key(slot, head, piece) + offset;
      if (piece < 2 * cache.pieces) return cache.value(slot, head, piece - cache.pieces) + offset;
      return reinterpret_cast<char*>(cache.scales_at(slot, head)) + offset;
    };
    for (int64_t i = 0; i < count; i++) {
      store(place(pairs[2 * i + 1]), load<uint32_t, 2>(place(pairs[2 * i])));
    }
  }
};

size_t cache_bytes(const Workspace& work, const CacheLayer& layer) {
  return size_t(work.page_count) * layer.heads * layer.sheet_bytes;
}

}  // namespace

Cache::Cache(const Workspace& work, Arena& arena) {
  const int type = work.cache_type;
  const int piece_bytes = kPiece * (type == MK_F32 ? 4 : type == MK_F16 ? 2 : 1);
  size_t page_bytes = 0;
  for (const mk_op& op : work.ops) {
    if (op.kind != MK_ATTENTION) continue;
    const int heads = op.b.width / op.head_size, pieces = ceil_div(op.head_size, kPiece);
    const int sheet_bytes = kPage * 2 * (pieces * piece_bytes + (type == MK_I8 ? 4 : 0));
    layers_.push_back({nullptr, type, heads, pieces, piece_bytes, sheet_bytes});
    page_bytes += size_t(heads) * sheet_bytes;
  }
  check_cache_size(work.page_count, page_bytes);
  std::vector<size_t> sizes;
  for (const CacheLayer& layer : layers_) sizes.push_back(cache_bytes(work, layer));
  auto next = layers_.begin();
  for (char* piece : arena.take_each(sizes)) (next++)->first = piece;
}

void Cache::store(const Workspace& work, const mk_op& op, int layer) const {
  const int waves = StoreHeads::kThreads / work.device.wave();
  launch(work.device, {ceil_div(2 * layers_[layer].heads, waves), work.row_count},
         StoreHeads{layers_[layer], work.lines(op.b), work.lines(op.c), work.rows, work.misfit,
                    op.head_size});
}

void Cache::copy_slots(const Workspace& work, const int32_t* pairs, int64_t count) const {
  for (auto first = layers_.begin(); count && first != layers_.end();) {
    const auto apart = [&](const CacheLayer& layer, const CacheLayer& next) {
      return next.heads != layer.heads || next.pieces != layer.pieces ||
             next.first != layer.first + cache_bytes(work, layer);
    };
    auto end = std::adjacent_find(first, layers_.end(), apart);
    if (end != layers_.end()) ++end;
    const CopySlots kernel{*first, cache_bytes(work, *first), pairs, count};
    const int blocks = ceil_div(first->heads * kernel.words_in_head(), CopySlots::kThreads);
    launch(work.device, {blocks, int(end - first)}, kernel);
    first = end;
  }
}

}  // namespace mk::gpu
