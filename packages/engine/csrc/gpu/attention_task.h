// What the kernels of attention share. Scores are in powers of two.
#pragma once

#include "gpu/attention_parts.h"
#include "gpu/cache.h"

namespace mk::gpu {

using Four = Pack<float>;

MK_DEVICE float add_dot(const Four& a, const float* b, float sum) {
  MK_UNROLL for (int i = 0; i < 4; i++) sum = math::fma(a[i], b[i], sum);
  return sum;
}

MK_DEVICE void add_times(Four& sum, float weight, const float* values) {
  MK_UNROLL for (int i = 0; i < 4; i++) sum[i] = math::fma(weight, values[i], sum[i]);
}

MK_DEVICE Four times(const float* values, float factor) {
  return {{values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor}};
}

// One attention operation in one step.
struct AttentionTask {
  CacheLayer cache;
  Lines queries, out;
  const mk_row* rows;
  const int32_t* indices;
  float* partials;
  int head_size, group, window;
  float scale, cap;

  // A position past the part's end stands for its last, so that every lane has something to load.
  MK_DEVICE int slot(const AttentionPart& part, int position) const {
    position = least(position, part.span.end - 1);
    if (position >= part.context) return indices[size_t(part.ancestors) + position - part.context];
    return indices[size_t(part.pages) + position / kPage] * kPage + position % kPage;
  }

  // What the part's qth query sees of it.
  MK_DEVICE Span seen(const AttentionPart& part, int q) const {
    const mk_row& row = rows[(part.first_query + q) / group];
    const Span span = span_of(row, window);
    const int end = part.span.end > part.context ? span.end : row.context;
    return {span.begin, least(end, part.span.end)};
  }

  MK_DEVICE const float* query(const AttentionPart& part, int kv_head, int q) const {
    const int number = part.first_query + q;
    return queries[number / group] + (kv_head * group + number % group) * head_size;
  }

  // Four values from dimension `at` on, with zeros past the head's end.
  MK_DEVICE Four four_of(const float* head, int at) const {
    Four four = {};
    if (at < head_size) four = load_view(head + at);
    MK_UNROLL for (int i = 1; i < 4; i++) four[i] = at + i < head_size ? four[i] : 0.f;
    return four;
  }

  MK_DEVICE float score(float product, int position, Span span) const {
    float value = product * scale;
    if (cap != 0) value = math::tanh(value) * cap;
    return position >= span.begin && position < span.end ? value * kLog2E : kUnseen;
  }

  MK_DEVICE float* partial(int line, int head) const {
    const size_t number = size_t(line) * cache.heads * group + head;
    return partials + number * AttentionParts::floats_per_head(head_size);
  }
  MK_DEVICE int peak_at() const { return round_up(head_size, 4); }

  // Both take the weighted values of dimensions [at, at + 4), the first of which is in the head.
  MK_DEVICE void finish(int row, int head, int at, const Four& values, float sum) const {
    const Four result = times(values.values, 1 / sum);
    float* to = out[row] + head * head_size + at;
    if (head_size % 4 == 0) return store(to, result);
    MK_UNROLL for (int i = 0; i < 4; i++) {
      if (at + i < head_size) to[i] = result[i];
    }
  }

  MK_DEVICE void put(const AttentionPart& part, int kv_head, int q, int at, const Four& values,
                     float peak, float sum) const {
    const int number = part.first_query + q;
    const int row = number / group, head = kv_head * group + number % group;
    if (part.line == MK_NONE) return finish(row, head, at, values, sum);
    float* to = partial(part.line + (row - part.first_query / group) * part.lines_per_row, head);
    store(to + at, values);
    if (at == 0) store(to + peak_at(), Pack<float, 2>{{peak, sum}});
  }
};

}  // namespace mk::gpu
