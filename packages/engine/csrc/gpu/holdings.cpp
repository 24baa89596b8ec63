#include "gpu/holdings.h"

#include <algorithm>
#include <map>

namespace mk::gpu {
namespace {

constexpr size_t kLogitBytes = 32 << 20;

// Calls use(tensor, bytes) for each tensor that the operation reads. The others were not checked,
// so they are cleared.
template <class Use>
void each_tensor(mk_op& op, Use use) {
  const bool linear = op.kind == MK_LINEAR, rotary = op.kind == MK_ROTARY;
  const bool panels = linear || op.kind == MK_EMBED || op.kind == MK_POSITION;
  const bool norms = linear || op.kind == MK_NORM;
  auto visit = [&](mk_tensor& tensor, bool read, bool in_panels = false) {
    if (!read || !tensor.rows) return void(tensor = {});
    use(tensor,
        in_panels ? size_t(matrix_bytes(tensor)) : size_t{4} * tensor.rows * tensor.columns);
  };
  visit(op.weight, panels || rotary, panels);
  visit(op.bias, linear || rotary);
  visit(op.norm, norms);
  visit(op.shift, norms);
}

// Takes room for the tensors that the operations name, a shared one once, and points them at it.
std::vector<Parcel> place_weights(const mk_plan& plan, std::vector<mk_op>& ops, Arena& arena) {
  struct Place {
    size_t bytes;
    char* address;
  };
  std::map<int64_t, Place> places;
  for (mk_op& op : ops) {
    each_tensor(op, [&](const mk_tensor& tensor, size_t bytes) {
      Place& place = places[tensor.offset];
      place.bytes = std::max(place.bytes, bytes);
    });
  }
  std::vector<size_t> sizes;
  for (const auto& [offset, place] : places) sizes.push_back(place.bytes);
  auto next = places.begin();
  for (char* piece : arena.take_each(sizes)) (next++)->second.address = piece;
  for (mk_op& op : ops) {
    each_tensor(op, [&](mk_tensor& tensor, size_t) {
      tensor.offset = reinterpret_cast<int64_t>(places[tensor.offset].address);
    });
  }
  std::vector<Parcel> parcels;
  if (!plan.weights) return parcels;
  for (const auto& [offset, place] : places) {
    parcels.push_back(
        {place.address, static_cast<const char*>(plan.weights) + offset, place.bytes});
  }
  return parcels;
}

// Enough for a step whose sequences fill the cache, with a pair of indices for each of their
// tokens. The interface itself sets no limit to the indices.
size_t usual_upload_bytes(const mk_plan& plan, const RowLimits& limits) {
  const size_t row =
      512 + 4 * (size_t{MK_MAX_ANCESTORS} + limits.embedding_width + limits.hidden_in_width);
  const size_t indices = std::min<size_t>(size_t{16} * kPage * plan.page_count, 16 << 20);
  return row * plan.max_rows + indices + (64 << 10);
}

}  // namespace

Holdings::Holdings(const mk_plan& plan, const RowLimits& limits, const Device& device,
                   Purpose purpose)
    : arena(device, purpose == kToCount),
      work{device,
           {plan.ops, plan.ops + plan.op_count},
           {},
           plan.logits,
           plan.max_rows,
           plan.page_count,
           plan.cache_type},
      upload_bytes(usual_upload_bytes(plan, limits)) {
  const std::vector<Parcel> weights = place_weights(plan, work.ops, arena);
  for (int width : limits.used_widths) {
    const size_t stride = stride_for(std::max(width, 1));
    work.buffers.push_back({arena.take<float>(stride * plan.max_rows), stride});
  }

  const size_t line = sizeof(float) * plan.logits.width;
  logit_lines = int(std::clamp<size_t>(kLogitBytes / line, 1, plan.max_rows));
  result_bytes = 4 * (1 + plan.max_rows * (1 + limits.hidden_out_width)) + logit_lines * line;
  results = arena.take<char>(result_bytes);
  work.misfit = reinterpret_cast<int32_t*>(results);

  linears = make_linears(work, arena);
  attention = make_attention(work, arena);
  sampler = make_sampler(work, arena);
  if (purpose == kToRun) device.send(weights);
}

}  // namespace mk::gpu
