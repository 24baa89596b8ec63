#include "gpu/session.h"

#include <algorithm>

#include "plan/stopwatch.h"

namespace mk::gpu {
namespace {

// Asking first gives the whole need in the message, and some drivers would promise any amount.
Holdings hold(const mk_plan& plan, const RowLimits& limits, const Device& device) {
  const int64_t bytes = Holdings(plan, limits, device, Holdings::kToCount).bytes();
  if (bytes > device.facts().free_bytes) fail_for_room("the weights and cache", double(bytes));
  return Holdings(plan, limits, device, Holdings::kToRun);
}

}  // namespace

int64_t session_bytes(const mk_plan& plan) {
  const RowLimits limits = check_plan(plan);
  const Device device;
  return Holdings(plan, limits, device, Holdings::kToCount).bytes();
}

Session::Session(const mk_plan& plan)
    : limits_(check_plan(plan)),
      held_(hold(plan, limits_, device_)),
      work_(held_.work),
      itinerary_(work_, limits_),
      host_results_(device_.allocate_pinned(held_.result_bytes)) {
  make_upload_room(held_.upload_bytes);
}

// Every call leaves the stream idle, even one that fails, so the next may fill the pinned memory.
template <class Call>
void Session::in_turn(Call call) {
  device_.enter();  // before the lock, which in a forked child may be held for ever
  const std::lock_guard lock(turn_);
  try {
    call();
  } catch (...) {
    device_.settle();
    throw;
  }
}

void Session::make_upload_room(size_t bytes) {
  Device::Memory host = device_.allocate_pinned(bytes);
  device_upload_ = device_.allocate(bytes, "a step's inputs");
  host_upload_ = std::move(host);
  upload_room_ = bytes;
}

template <class Fill>
void Session::send(Fill fill) {
  for (;;) {
    Upload upload(host_upload_.get(), device_upload_.get(), upload_room_);
    fill(upload);
    if (upload.fits())
      return device_.upload(device_upload_.get(), host_upload_.get(), upload.used());
    make_upload_room(2 * upload.used());
  }
}

void Session::enter(const Leg& leg) {
  work_.host_rows = leg.rows.host.data();
  work_.rows = leg.rows.device;
  work_.row_count = leg.rows.size();
  // The lines ascend, so if the last is in its place, all are: as in every step of decoding.
  if (leg.from.host.empty() || leg.from.host.back() == leg.from.size() - 1) return;
  for (const int number : leg.live) {
    const Lines buffer = work_.buffers[number];
    close_up(device_, buffer, leg.from.device, leg.from.size(), int(buffer.stride) - kPanel);
  }
}

void Session::step(const mk_step& step) {
  check_step(limits_, step);
  const bool adapted = check_adapters(work_.ops, step);
  if (!step.row_count) return;
  in_turn([&] {
    work_.step = &step;
    send([&](Upload& upload) {
      itinerary_.prepare(work_, step, upload);
      enter(itinerary_.legs[0]);
      work_.adapters = adapted ? upload.add(adapters_.table(step)) : nullptr;
      held_.attention->prepare(work_, upload);
    });
    const size_t hidden = 1 + itinerary_.draws.size();
    const size_t logits = hidden + itinerary_.legs[0].hidden.size() * limits_.hidden_out_width;
    run(step, {1, hidden, logits});
  });
}

void Session::run(const mk_step& step, const Places& places) {
  Stopwatch stopwatch(step.seconds);
  const Leg* leg = itinerary_.legs.data();
  float* tapped = reinterpret_cast<float*>(held_.results) + places.hidden;
  int layer = 0;
  for (size_t index = 0; index < work_.ops.size() && work_.row_count; index++) {
    const mk_op& op = work_.ops[index];
    const bool shared =
        !step.seconds && index + 1 < work_.ops.size() && share_a_launch(op, work_.ops[index + 1]);
    const mk_op* beside = shared ? &work_.ops[++index] : nullptr;
    switch (op.kind) {
      case MK_EMBED:
        embed(work_, op);
        break;
      case MK_POSITION:
        position(work_, op);
        break;
      case MK_NORM:
        norm(work_, op, beside);
        break;
      case MK_LINEAR:
        held_.linears->run(work_, index);
        break;
      case MK_ROTARY:
        rotary(work_, op, beside);
        break;
      case MK_ATTENTION:
        held_.attention->run(work_, index, layer++);
        break;
      case MK_TOP_K:
        held_.sampler->top_k(work_, op);
        break;
      case MK_SELECT:
        enter(*++leg);
        break;
      case MK_TAP:
        gather(device_, work_.lines(op.a), leg->hidden.device, leg->hidden.size(), op.a.width,
               {tapped, size_t(limits_.hidden_out_width)});
        tapped += op.a.width;
        break;
      default:
        columnwise(work_, op);
    }
    if (step.seconds) device_.wait();
    stopwatch.lap(index);
  }
  finish(step, places);
  stopwatch.lap(work_.ops.size());
}

// One download, unless there are more logits than the results have room for. The logits are
// gathered before the sampler may overwrite them.
void Session::finish(const mk_step& step, const Places& places) {
  auto* const results = reinterpret_cast<float*>(held_.results);
  auto* const host = reinterpret_cast<float*>(host_results_.get());
  const Listed<int32_t>& lines = itinerary_.logits;
  const Listed<Draw>& draws = itinerary_.draws;
  const size_t width = work_.logits.width;
  for (int first = 0, last = false; !last; first += held_.logit_lines) {
    const int count = std::min(held_.logit_lines, lines.size() - first);
    last = first + count == lines.size();
    gather(device_, work_.lines(work_.logits), lines.device + first, count, int(width),
           {results + places.logits, width});
    if (last && draws.size()) {
      held_.sampler->run(work_, draws.host, draws.device, work_.misfit + places.tokens);
    }
    const size_t start = last ? 0 : places.logits, end = places.logits + count * width;
    device_.download(host + start, results + start, (end - start) * sizeof(float));
    device_.wait();
    if (count) std::copy(host + places.logits, host + end, step.logits + first * width);
  }

  const auto* words = reinterpret_cast<const int32_t*>(host_results_.get());
  if (words[0]) {
    device_.zero(work_.misfit, sizeof(int32_t));
    fail_for_misfit(work_.cache_type == MK_F16);
  }
  std::copy(host + places.hidden, host + places.logits, step.hidden_out);
  std::copy(words + places.tokens, words + places.hidden, step.tokens);
  check_tokens(step.tokens, draws.size());
}

void Session::copy_slots(const int32_t* pairs, int64_t count) {
  check_slot_pairs(limits_, pairs, count);
  if (count <= 0) return;
  in_turn([&] {
    const int32_t* sent = nullptr;
    send([&](Upload& upload) { sent = upload.add(pairs, size_t(2 * count)); });
    held_.attention->copy_slots(work_, sent, count);
    device_.wait();
  });
}

// The cache stays whole: a step must not have to allocate.
void Session::release_pages(int first_page) const { check_first_page(limits_, first_page); }

void Session::keep_adapter(const mk_adapter& adapter) {
  in_turn([&] { adapters_.keep(work_, adapter); });
}

void Session::forget_adapter(const mk_adapter& adapter) {
  in_turn([&] { adapters_.forget(adapter); });
}

}  // namespace mk::gpu
