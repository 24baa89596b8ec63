#include "gpu/adapters.h"

#include <algorithm>

namespace mk::gpu {
namespace {

// The records are checked only by a step that uses them, so here they may hold anything.
int widest_rank(const mk_adapter& adapter, size_t op_count) {
  int widest = 0;
  for (size_t i = 0; i < std::min(op_count, size_t(adapter.bytes) / sizeof(mk_lora)); i++) {
    mk_lora lora;
    std::memcpy(&lora, static_cast<const char*>(adapter.data) + i * sizeof lora, sizeof lora);
    if (lora.rank <= MK_MAX_LORA_RANK) widest = std::max(widest, lora.rank);
  }
  return widest;
}

}  // namespace

void KeptAdapters::keep(Workspace& work, const mk_adapter& adapter) {
  if (adapter.bytes < 0) fail(MK_INVALID, "an adapter's size is out of range");
  const Device& device = work.device;
  const size_t bytes = size_t(adapter.bytes);
  Device::Memory memory = device.allocate(bytes, "an adapter");
  device.send({{memory.get(), static_cast<const char*>(adapter.data), bytes}});

  const size_t stride = stride_for(widest_rank(adapter, work.ops.size()));
  if (stride > work.ranks.stride) {
    const size_t scratch = stride * work.max_rows * sizeof(float);
    ranks_ = device.allocate(scratch, "an adapter's products");
    work.ranks = {reinterpret_cast<float*>(ranks_.get()), stride};
    device.zero(ranks_.get(), scratch);
    device.wait();
  }
  kept_.push_back({adapter, std::move(memory)});
}

void KeptAdapters::forget(const mk_adapter& adapter) {
  if (const auto found = find(adapter); found != kept_.end()) kept_.erase(found);
}

const std::vector<const char*>& KeptAdapters::table(const mk_step& step) {
  table_.assign(size_t(step.adapter_count), nullptr);
  for (int i = 0; i < step.row_count; i++) {
    const int number = step.rows[i].adapter;
    if (number == MK_NONE || table_[number]) continue;
    const auto found = find(step.adapters[number]);
    if (found == kept_.end()) fail(MK_INVALID, "adapter %d is not on the device", number);
    table_[number] = found->memory.get();
  }
  return table_;
}

std::vector<KeptAdapters::Kept>::iterator KeptAdapters::find(const mk_adapter& adapter) {
  return std::find_if(kept_.begin(), kept_.end(), [&](const Kept& kept) {
    return kept.host.data == adapter.data && kept.host.bytes == adapter.bytes;
  });
}

}  // namespace mk::gpu
