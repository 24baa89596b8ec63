#include "cpu/attention_tile.h"

#include <climits>

#include "cpu/curves.h"
#include "cpu/float_tile.h"

namespace mk {

template <class T>
TileAttention<T>::TileAttention(const Workspace& work, const mk_op& op, const CacheLayer& layer,
                                const Tile& tile, AttentionScratch& scratch)
    : layer_(layer),
      tile_(tile),
      scratch_(scratch),
      row_(*work.rows[tile.first / (op.a.width / op.b.width)]),
      indices_(work.step->indices),
      cap_(op.cap * kLog2E),
      first_tree_page_(row_.ancestor_count ? row_.context / kPage : INT_MAX) {
  const int group = op.a.width / op.b.width, size = op.head_size;
  // Scores end up in powers of two. Under a cap, that factor comes after the tanh.
  const float scale = op.cap != 0 ? op.scale : op.scale * kLog2E;
  for (int q = 0; q < tile.count; q++) {
    const int row = (tile.first + q) / group, head = tile.head * group + (tile.first + q) % group;
    const float* query = work.lines(op.a)[row] + head * size;
    for (int i = 0; i < size; i++) scratch.queries[q * size + i] = query[i] * scale;
    const Span span = span_of(*work.rows[row], op.window);
    begins_[q] = span.begin;
    ends_[q] = span.end;
  }
  if (row_.ancestor_count) gather_tree();
}

// Lays the ancestors out where plain decoding would have put them, after the end of the context.
template <class T>
void TileAttention<T>::gather_tree() {
  const int start = first_tree_page_ * kPage;
  if (row_.context > start) {
    const Sheet<T> last = layer_.sheet<T>(indices_[row_.pages + first_tree_page_], tile_.head);
    std::memcpy(scratch_.tree[0], last.data, sheet_bytes(last.head_size, sizeof(T)));
  }
  for (int i = 0; i < row_.ancestor_count; i++) {
    const int position = row_.context + i, slot = indices_[row_.ancestors + i];
    sheet(position / kPage)
        .copy(position % kPage, layer_.sheet<T>(slot / kPage, tile_.head), slot % kPage);
  }
}

template <class T>
Sheet<T> TileAttention<T>::sheet(int page) const {
  if (page >= first_tree_page_) return {scratch_.tree[page - first_tree_page_], layer_.head_size};
  return layer_.sheet<T>(indices_[row_.pages + page], tile_.head);
}

template <class T>
void TileAttention<T>::attend(int segment, Partials results, const T* following) const {
  const int count = tile_.count, size = layer_.head_size, base = segment * kSegment;
  const int begin = std::max(base, *std::min_element(begins_, begins_ + count));
  const int end = std::min(base + kSegment, *std::max_element(ends_, ends_ + count));
  const int first_page = begin / kPage, end_page = ceil_div(end, kPage);
  constexpr size_t kScoreStride = sizeof scratch_.scores[0] / sizeof(float);

  for (int page = first_page; page < end_page; page++) {
    const Product product{scratch_.queries,
                          size_t(size),
                          scratch_.scores[0] + page * kPage - base,
                          kScoreStride,
                          count,
                          size,
                          false};
    const T* ahead = page + 1 < end_page ? sheet(page + 1).keys() : sheet(first_page).values(0);
    multiply_stored_panel<T>(product, sheet(page).keys(), ahead, scratch_.spare);
  }
  for (int q = 0; q < count; q++) weigh(q, base, first_page, end_page, results);
  for (int page = first_page; page < end_page; page++) {
    const T* ahead = page + 1 < end_page ? sheet(page + 1).values(0) : following;
    for (int at = 0; at < size; at += kPanel) {
      const Product product{scratch_.scores[0] + page * kPage - base,
                            kScoreStride,
                            results.first + at,
                            Partials::stride(size),
                            count,
                            std::min(kPage, end - page * kPage),
                            page > first_page};
      multiply_stored_panel<T>(product, sheet(page).values(at / kPanel), ahead + at * kPage,
                               scratch_.spare);
    }
  }
}

// Turns a query's scores into weights.
template <class T>
void TileAttention<T>::weigh(int query, int base, int first_page, int end_page,
                             Partials results) const {
  float* scores = scratch_.scores[query];
  const int first = first_page * kPage - base, last = end_page * kPage - base;
  auto scale_by = [&](auto scales_of) {
    for (int page = first_page; page < end_page; page++) {
      float* at = scores + page * kPage - base;
      const float* scales = scales_of(sheet(page));
      for (int i = 0; i < kPage; i += kLanes) store(at + i, load(at + i) * load(scales + i));
    }
  };

  if (Sheet<T>::kScaled) scale_by([](Sheet<T> sheet) { return sheet.key_scales(); });
  if (const float cap = cap_; cap != 0) {
    for (int i = first; i < last; i += kLanes) store(scores + i, tanh(load(scores + i)) * cap);
  }
  for (int i = first; i < std::min(last, begins_[query] - base); i++) scores[i] = kUnseen;
  for (int i = std::max(first, ends_[query] - base); i < last; i++) scores[i] = kUnseen;

  Floats peaks[2] = {splat(kNoPeak), splat(kNoPeak)};
  for (int i = first; i < last; i += 2 * kLanes) {
    MK_UNROLL for (int v = 0; v < 2; v++) peaks[v] = max(load(scores + i + v * kLanes), peaks[v]);
  }
  const float peak = max_of(max(peaks[0], peaks[1]));
  Floats sums = {};
  for (int i = first; i < last; i += kPage) {
    MK_UNROLL for (int v = 0; v < kPage; v += kLanes) {
      const Floats weights = exp2(load(scores + i + v) - peak);
      store(scores + i + v, weights);
      sums += weights;
    }
  }
  if (Sheet<T>::kScaled) scale_by([](Sheet<T> sheet) { return sheet.value_scales(); });
  results.peak(query) = peak;
  results.sum(query) = sum_of(sums);
}

template class TileAttention<float>;
template class TileAttention<Half>;
template class TileAttention<int8_t>;

void merge(Partials merged, Partials later, int queries) {
  for (int q = 0; q < queries; q++) {
    const float peak = std::max(merged.peak(q), later.peak(q));
    const Floats old = exp2(splat(merged.peak(q) - peak)),
                 added = exp2(splat(later.peak(q) - peak));
    float* values = merged.values(q);
    for (int i = 0; i < merged.head_size; i += kLanes) {
      store(values + i, load(values + i) * old + load(later.values(q) + i) * added);
    }
    merged.sum(q) = merged.sum(q) * old[0] + later.sum(q) * added[0];
    merged.peak(q) = peak;
  }
}

}  // namespace mk
