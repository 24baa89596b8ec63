// The paged KV cache on the device: [layer][page][key-value head], each of them a sheet.
//
// A head is cut into pieces of 8 values, the last padded with zeros. A sheet holds
//
//   keys    [piece][32 positions]  so that lanes which each take a position read one run of bytes
//   values  [32 positions][piece]  and so do lanes which each take a piece
//   scales  [32 positions]         with int8 only: the key's, then the value's
//
// It never holds a value that is not finite, so a weight of zero hides any slot.
#pragma once

#include "gpu/kernel.h"
#include "gpu/workspace.h"

namespace mk::gpu {

constexpr int kPiece = 8;
using Piece = float[kPiece];

// One attention operation's part of the cache. The type is tested at run time, once for several
// loads and alike in all lanes, which spares every kernel three instantiations.
struct CacheLayer {
  char* first;
  int type, heads, pieces, piece_bytes, sheet_bytes;

  MK_DEVICE char* sheet(int slot, int head) const {
    return first + (size_t(slot / kPage) * heads + head) * sheet_bytes;
  }
  MK_DEVICE char* key(int slot, int head, int piece) const {
    return sheet(slot, head) + (piece * kPage + slot % kPage) * piece_bytes;
  }
  MK_DEVICE char* value(int slot, int head, int piece) const {
    return sheet(slot, head) + ((kPage + slot % kPage) * pieces + piece) * piece_bytes;
  }
  MK_DEVICE float* scales_at(int slot, int head) const {
    char* scales = sheet(slot, head) + 2 * kPage * pieces * piece_bytes;
    return reinterpret_cast<float*>(scales) + slot % kPage * 2;
  }
  MK_DEVICE Pack<float, 2> scales(int slot, int head) const {
    if (type != MK_I8) return {{1, 1}};
    return load<float, 2>(scales_at(slot, head));
  }

  // Without their scales. All the loads are under way before the first is needed.
  template <int Count>
  MK_DEVICE void read(const char* (&from)[Count], Piece (&to)[Count]) const {
    if (type == MK_F16) return read_as<Half, kPiece>(from, to);
    if (type == MK_I8) return read_as<int8_t, kPiece>(from, to);
    read_as<float, 4>(from, to);
  }

 private:
  template <class T, int AtOnce, int Count>
  static MK_DEVICE void read_as(const char* (&from)[Count], Piece (&to)[Count]) {
    MK_UNROLL for (int i = 0; i < Count; i++) {
      MK_UNROLL for (int at = 0; at < kPiece; at += AtOnce) {
        const Pack<T, AtOnce> pack = load<T, AtOnce>(from[i] + at * sizeof(T));
        MK_UNROLL for (int j = 0; j < AtOnce; j++) to[i][at + j] = widen(pack[j]);
      }
    }
  }
};

class Cache {
 public:
  Cache(const Workspace& work, Arena& arena);

  const CacheLayer& layer(int index) const { return layers_[index]; }
  // Puts each row's keys and values into its slot.
  void store(const Workspace& work, const mk_op& op, int layer) const;
  void copy_slots(const Workspace& work, const int32_t* pairs, int64_t count) const;

 private:
  std::vector<CacheLayer> layers_;
};

}  // namespace mk::gpu
