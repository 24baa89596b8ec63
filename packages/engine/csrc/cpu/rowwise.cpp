// The operations that treat each row alone.
#include "cpu/curves.h"
#include "cpu/norm.h"
#include "cpu/workspace.h"

namespace mk {
namespace {

template <class T>
float one_float(const T& value) {
  T lanes[kLanes] = {value};
  return widen(lanes)[0];
}

template <class T>
void read_row(const T* panel, int row, int columns, float* out) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    for (int first = 0; first < columns; first += kLanes) {
      T lanes[kLanes] = {};
      for (int i = 0; i < std::min(kLanes, columns - first); i++) {
        lanes[i] = panel[size_t(first + i) * kPanel + row];
      }
      store(out + first, widen(lanes));
    }
  } else {
    for (int block = 0; block * kBlock < columns; block++) {
      float scale = one_float(panel[block].scales[row]);
      for (int i = 0; i < kBlock; i++) {
        int code = quad_of<uint32_t>(panel[block], i / 4, row) >> (i % 4 * 8) & 255;
        out[block * kBlock + i] = float(code - T::kZero) * scale;
      }
    }
  }
}

template <class Slice>
void read_row(const Groups& groups, const char* panel, int row, float* out) {
  const int lane = row % kLanes;
  for (int slice = 0; slice < groups.slices; slice++) {
    const char* header = panel + groups.header_at(slice);
    const auto& codes = *reinterpret_cast<const Slice*>(panel + groups.slice_at(slice));
    const float scale = groups.scales(header, row - lane)[lane];
    const float zero = groups.zeros<Slice>(header, row - lane)[lane];
    for (int i = 0; i < 4 * Slice::kQuads; i++) {
      *out++ = (float(quad_of<uint32_t>(codes, i / 4, row) >> (i % 4 * 8) & 255) - zero) * scale;
    }
  }
}

void look_up(const Workspace& work, const mk_tensor& table, int row, float* out) {
  const char* data = work.weights + table.offset + row / kPanel * panel_bytes(table);
  if (table.blocks) {
    const Groups groups(table);
    return with_slices(table.type, groups, [&](auto* kind) {
      read_row<std::decay_t<decltype(*kind)>>(groups, data, row % kPanel, out);
    });
  }
  with_type(table, data, [&](auto* panel) { read_row(panel, row % kPanel, table.columns, out); });
}

// One position's cosines or sines, each pair's from its own axis.
const float* angles(const float* table, const mk_op& op, const mk_row& row, float* mixed) {
  const size_t pairs = op.weight.columns;
  if (op.axis_ends[0] == op.weight.columns) return table + row.position[0] * pairs;
  for (int i = 0; i < op.weight.columns; i++) {
    mixed[i] = table[row.position[(i >= op.axis_ends[0]) + (i >= op.axis_ends[1])] * pairs + i];
  }
  return mixed;
}

// The compiler vectorises this; no rounding depends on how.
template <int Step>
void rotate(const float* __restrict in, const float* __restrict cosines,
            const float* __restrict sines, int pairs, float* __restrict out) {
  const int partner = Step == 1 ? pairs : 1;
  for (int i = 0; i < pairs; i++) {
    out[i * Step] = in[i * Step] * cosines[i] - in[i * Step + partner] * sines[i];
  }
  for (int i = 0; i < pairs; i++) {
    out[i * Step + partner] = in[i * Step + partner] * cosines[i] + in[i * Step] * sines[i];
  }
}

}  // namespace

void embed(const Workspace& work, const mk_op& op) {
  const Lines out = work.lines(op.out);
  const size_t width = op.out.width;
  work.each_row(op.out.width, [&](int index) {
    const mk_row& row = *work.rows[index];
    if (row.token == MK_NONE) {
      std::memcpy(out[index], work.step->embeddings + row.embedding * width, width * sizeof(float));
      return;
    }
    look_up(work, op.weight, row.token, out[index]);
    for (size_t i = 0; i < width; i += kLanes)
      store(out[index] + i, load(out[index] + i) * op.scale);
  });
}

void position(const Workspace& work, const mk_op& op) {
  work.each_row(op.out.width, [&](int row) {
    look_up(work, op.weight, work.rows[row]->position[0], work.lines(op.out)[row]);
  });
}

void hidden_in(const Workspace& work, const mk_op& op) {
  const size_t width = op.out.width;
  work.each_row(op.out.width, [&](int row) {
    std::memcpy(work.lines(op.out)[row], work.step->hidden_in + work.rows[row]->hidden * width,
                width * sizeof(float));
  });
}

void norm(const Workspace& work, const mk_op& op) {
  const Lines in = work.lines(op.a), out = work.lines(op.out);
  const int group = op.norm.columns;
  const float *weights = work.floats(op.norm), *shifts = work.floats(op.shift);
  work.each_row(op.out.width, [&](int row) {
    for (int at = 0; at < op.out.width; at += group) {
      Normalised(in[row] + at, group, weights, shifts, op.epsilon).write(out[row] + at);
    }
    if (op.b.buffer == MK_NONE) return;
    const float* residual = work.lines(op.b)[row];
    for (int i = 0; i < op.out.width; i += kLanes) {
      store(out[row] + i, load(out[row] + i) + load(residual + i));
    }
  });
}

void rotary(const Workspace& work, const mk_op& op) {
  const Lines in = work.lines(op.a), out = work.lines(op.out);
  const int pairs = op.weight.columns;
  const auto rotate_head = op.flags & MK_INTERLEAVED ? rotate<2> : rotate<1>;
  work.each_row(op.out.width, [&](int row) {
    float mixed[2][MK_MAX_HEAD_SIZE / 2];
    const float* cosines = angles(work.floats(op.weight), op, *work.rows[row], mixed[0]);
    const float* sines = angles(work.floats(op.bias), op, *work.rows[row], mixed[1]);
    if (2 * pairs < op.head_size) std::memcpy(out[row], in[row], op.out.width * sizeof(float));
    for (int at = 0; at < op.out.width; at += op.head_size) {
      rotate_head(in[row] + at, cosines, sines, pairs, out[row] + at);
    }
  });
}

void elementwise(const Workspace& work, const mk_op& op) {
  const Lines a = work.lines(op.a), out = work.lines(op.out);
  const Lines b = op.kind == MK_SIGMOID ? a : work.lines(op.b);
  work.each_row(op.out.width, [&](int row) {
    for (int i = 0; i < op.out.width; i += kLanes) {
      Floats x = load(a[row] + i), y = load(b[row] + i);
      store(out[row] + i, op.kind == MK_ADD ? x + y : op.kind == MK_MULTIPLY ? x * y : sigmoid(x));
    }
  });
}

void concat(const Workspace& work, const mk_op& op) {
  const Lines a = work.lines(op.a), b = work.lines(op.b), out = work.lines(op.out);
  work.each_row(op.out.width, [&](int row) {
    std::copy_n(b[row], op.b.width, std::copy_n(a[row], op.a.width, out[row]));
  });
}

void map(const Workspace& work, const mk_op& op) {
  const Lines in = work.lines(op.a), out = work.lines(op.out);
  work.each_row(op.out.width, [&](int row) {
    with_activation(op, [&](auto activation) {
      for (int i = 0; i < op.out.width; i += kLanes) {
        store(out[row] + i, scaled(activation(load(in[row] + i)), op.scale, op.cap));
      }
    });
  });
}

}  // namespace mk
