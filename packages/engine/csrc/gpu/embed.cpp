// A row of a table: a token's embedding, or a position's.
//
// A table is in panels, as the output head often shares it. So a row is spread over its whole
// panel, which is read a piece at a time, once for each token of a step.
#include "gpu/matrix.h"

namespace mk::gpu {
namespace {

// A thread has one column.
struct LookUp {
  static constexpr int kThreads = 128;
  struct Shared {};

  Matrix table;
  const mk_row* rows;
  bool by_position;
  const float* brought;
  float scale;
  Lines out;

  // One of the four, without indexing registers.
  MK_DEVICE static float pick(const Floats& values, int i) {
    return i < 2 ? (i == 0 ? values[0] : values[1]) : (i == 2 ? values[2] : values[3]);
  }

  MK_DEVICE Floats four_rows(int row, int column) const {
    const char* panel = table.panel(row / kPanel);
    const int member = row % kPanel / 4, octet = column / kOctet;
    if (table.has_codes()) {
      return table.weights(table.codes(panel, octet, member), table.header(panel, octet, member),
                           column % kOctet);
    }
    const bool wide = table.type == MK_F32;
    const Words piece = load<uint32_t>(table.floats_at(panel, column, wide ? member : member / 2));
    return wide ? as_floats(piece) : table.widened(piece, member % 2);
  }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int column = block.x() * kThreads + block.thread();
    if (column >= table.columns) return;
    const mk_row& row = rows[block.y()];
    const int index = by_position ? row.position[0] : row.token;
    out[block.y()][column] = index == MK_NONE
                                 ? brought[size_t(row.embedding) * table.columns + column]
                                 : pick(four_rows(index, column), index % 4) * scale;
  }
};

void look_up(const Workspace& work, const mk_op& op, bool by_position) {
  launch(work.device, {ceil_div(op.out.width, LookUp::kThreads), work.row_count},
         LookUp{Matrix(op.weight), work.rows, by_position, work.embeddings, op.scale,
                work.lines(op.out)});
}

}  // namespace

void embed(const Workspace& work, const mk_op& op) { look_up(work, op, false); }
void position(const Workspace& work, const mk_op& op) { look_up(work, op, true); }

}  // namespace mk::gpu
