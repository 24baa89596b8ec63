// What the operations of a step work on, and the operations themselves.
#pragma once

#include <memory>
#include <vector>

#include "gpu/device.h"
#include "gpu/upload.h"

namespace mk::gpu {

// Pointers are to the device's memory, unless their comment says "host".
struct Workspace {
  const Device& device;
  // The plan's, but each tensor's `offset` is its address on the device, a multiple of 256.
  std::vector<mk_op> ops;
  std::vector<Lines> buffers;  // each line starts at a multiple of 128 bytes
  mk_view logits;
  int max_rows, page_count, cache_type;

  const mk_step* step = nullptr;      // host
  const mk_row* host_rows = nullptr;  // host: those that MK_SELECT has not dropped
  const mk_row* rows = nullptr;       // the same rows; row i has line i of every buffer
  int row_count = 0;
  const int32_t* indices = nullptr;
  const float *embeddings = nullptr, *hidden_in = nullptr;  // as `embedding` and `hidden` count

  // Zero, until attention sets it to 1 for a key or value that the cache cannot hold.
  int32_t* misfit = nullptr;

  // The data of each of the step's adapters, by a row's `adapter`. Null if no row has one.
  const char* const* adapters = nullptr;
  Lines ranks{};  // scratch for `max_rows` rows, as wide as the rank of any of those adapters

  Lines lines(const mk_view& view) const {
    return {buffers[view.buffer].first + view.offset, buffers[view.buffer].stride};
  }

  // Null for an unused tensor.
  static const char* data(const mk_tensor& tensor) {
    return tensor.rows ? reinterpret_cast<const char*>(tensor.offset) : nullptr;
  }
  static const float* floats(const mk_tensor& tensor) {
    return reinterpret_cast<const float*>(data(tensor));
  }
};

// The operations that own memory are objects. Each is first made with an Arena that only counts,
// so a constructor takes memory, but neither touches it nor launches anything.
//
// prepare() sees every row of the step, and adds its own tables to the upload. It is called again
// if the upload had to grow. Everything else only launches kernels.

class Linears {
 public:
  virtual ~Linears() = default;
  virtual void run(const Workspace& work, size_t index) = 0;
};

class Attention {
 public:
  virtual ~Attention() = default;
  virtual void prepare(const Workspace& work, Upload& upload) = 0;
  virtual void run(const Workspace& work, size_t index, int layer) = 0;
  // `count` pairs of slots on the device, source then target, to be copied in order.
  virtual void copy_slots(const Workspace& work, const int32_t* pairs, int64_t count) = 0;
};

// A row that wants a token.
struct Draw {
  mk_sampler sampler;
  int32_t line;  // of the logits
  int32_t reserved;
};

class Sampler {
 public:
  virtual ~Sampler() = default;
  // tokens[i] is that of draws[i], or MK_NONE if its logits are not finite. May overwrite those.
  virtual void run(const Workspace& work, const std::vector<Draw>& host_draws, const Draw* draws,
                   int32_t* tokens) = 0;
  virtual void top_k(const Workspace& work, const mk_op& op) = 0;
};

std::unique_ptr<Linears> make_linears(const Workspace& work, Arena& arena);
std::unique_ptr<Attention> make_attention(const Workspace& work, Arena& arena);
std::unique_ptr<Sampler> make_sampler(const Workspace& work, Arena& arena);

void embed(const Workspace& work, const mk_op& op);
void position(const Workspace& work, const mk_op& op);
void columnwise(const Workspace& work, const mk_op& op);  // every other kind that has an `out`

// `beside` is null, or the next operation, if the two can share a launch.
bool share_a_launch(const mk_op& op, const mk_op& next);
void norm(const Workspace& work, const mk_op& op, const mk_op* beside);
void rotary(const Workspace& work, const mk_op& op, const mk_op* beside);

// Line lines[i] of `from` goes to line i of `to`, which need not be aligned.
void gather(const Device& device, Lines from, const int32_t* lines, int count, int width, Lines to);
// The same within one buffer. `lines` ascend.
void close_up(const Device& device, Lines buffer, const int32_t* lines, int count, int width);

mk_limits measure_limits(const Device& device);

}  // namespace mk::gpu
