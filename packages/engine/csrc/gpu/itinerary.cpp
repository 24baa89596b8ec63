#include "gpu/itinerary.h"

namespace mk::gpu {
namespace {

// Packs the lines that the rows name, which may be a few of many, and renumbers them.
const float* add_lines(Upload& upload, std::vector<mk_row>& rows, int32_t mk_row::* field,
                       const float* lines, size_t width) {
  const float* first = upload.add(lines, 0);
  int count = 0;
  for (mk_row& row : rows) {
    if (row.*field == MK_NONE) continue;
    upload.extend(lines + row.*field * width, width);
    row.*field = count++;
  }
  return first;
}

void list_lines(const Leg& leg, int want, Listed<int32_t>& lines, Upload& upload) {
  lines.host.clear();
  for (int line = 0; line < leg.rows.size(); line++) {
    if (leg.rows.host[line].wants & want) lines.host.push_back(line);
  }
  lines.device = upload.add(lines.host);
}

}  // namespace

Itinerary::Itinerary(const Workspace& work, const RowLimits& limits)
    : legs(1), embedding_width_(limits.embedding_width), hidden_in_width_(limits.hidden_in_width) {
  // From the last operation back. A view that a kind does not read may hold anything.
  std::vector<bool> live(work.buffers.size());
  live[work.logits.buffer] = true;
  int wants = MK_WANT_LOGITS;
  for (auto op = work.ops.rbegin(); op != work.ops.rend(); ++op) {
    if (op->kind == MK_SELECT) {
      Leg& leg = *legs.emplace(legs.begin() + 1);
      leg.wants = wants;
      for (size_t i = 0; i < live.size(); i++) {
        if (live[i]) leg.live.push_back(int(i));
      }
      continue;
    }
    if (op->kind == MK_TAP) wants |= MK_WANT_HIDDEN;
    if (op->kind != MK_TAP) live[op->out.buffer] = false;
    for (const mk_view& view : {op->a, op->b, op->c}) {
      if (size_t(view.buffer) < live.size()) live[view.buffer] = true;
    }
  }
}

void Itinerary::prepare(Workspace& work, const mk_step& step, Upload& upload) {
  std::vector<mk_row>& all = legs[0].rows.host;
  all.assign(step.rows, step.rows + step.row_count);
  work.embeddings = add_lines(upload, all, &mk_row::embedding, step.embeddings, embedding_width_);
  work.hidden_in = add_lines(upload, all, &mk_row::hidden, step.hidden_in, hidden_in_width_);
  work.indices = upload.add(step.indices, size_t(step.index_count));

  for (size_t i = 0; i < legs.size(); i++) {
    Leg& leg = legs[i];
    if (i > 0) {
      leg.rows.host.clear();
      leg.from.host.clear();
      for (int line = 0; line < legs[i - 1].rows.size(); line++) {
        const mk_row& row = legs[i - 1].rows.host[line];
        if (!goes_on(row, leg.wants)) continue;
        leg.rows.host.push_back(row);
        leg.from.host.push_back(line);
      }
      leg.from.device = upload.add(leg.from.host);
    }
    leg.rows.device = upload.add(leg.rows.host);
    list_lines(leg, MK_WANT_HIDDEN, leg.hidden, upload);
  }

  const Leg& last = legs.back();
  list_lines(last, MK_WANT_LOGITS, logits, upload);
  draws.host.clear();
  for (int line = 0; line < last.rows.size(); line++) {
    const int sampler = last.rows.host[line].sampler;
    if (sampler != MK_NONE) draws.host.push_back({step.samplers[sampler], line, 0});
  }
  draws.device = upload.add(draws.host);
}

}  // namespace mk::gpu
