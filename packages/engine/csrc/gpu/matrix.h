// Reads the panels of plan/layout.h as they are stored.
//
// Every format has lines of 128 bytes, so a team of eight neighbouring threads reads one in 16-byte
// loads, and each member gets four rows. Only 16-bit floats differ, with two inputs to a line.
// Panels, groups and slices all start at multiples of 32 bytes.
//
// No load is under a condition, and what it gives is not touched until it is needed. Compilers
// would otherwise wait for each load before they issue the next. So an index past the end reads the
// last one again, which then meets inputs that are zeros.
#pragma once

#include "gpu/kernel.h"
#include "gpu/workspace.h"

namespace mk::gpu {

using Words = Pack<uint32_t>;
using Floats = Pack<float>;

MK_DEVICE Floats as_floats(const Words& words) { return bit_cast<Floats>(words); }

// Unlike `?:` on two elements, this never becomes an index, which would put their array in memory.
MK_DEVICE uint32_t choose(bool first, uint32_t a, uint32_t b) { return first ? a : b; }

constexpr int kTeam = 8;
constexpr int kOctet = 8;  // consecutive inputs: one line of 4-bit codes, or two of 8-bit ones

// What a member loads for its four rows. Only Matrix can make sense of either.
struct OctetCodes {
  Words lines[2];
};

struct GroupHeader {
  Words scales;  // four floats, or eight halves
  uint32_t zeros;
  bool odd;  // has the last four of those halves
};

class Matrix {
 public:
  explicit Matrix(const mk_tensor& tensor)
      : type(tensor.type),
        panels(panel_count(tensor)),
        columns(tensor.columns),
        data_(Workspace::data(tensor)),
        panel_bytes_(panel_bytes(tensor)) {
    const GroupLayout groups(tensor);
    narrow = groups.slice_inputs < kBlock;
    nibbles_ = type == MK_Q4 ? 0x0f0f0f0fu : 0;
    bytes_ = type == MK_Q4 ? 0 : ~0u;
    wide_ = groups.wide;
    has_zeros_ = groups.has_zeros;
    last_octet_ = has_codes() ? groups.slices * groups.slice_inputs / kOctet - 1 : 0;
    group_shift_ = __builtin_ctz(groups.size / kOctet);
    group_bytes_ = groups.header_bytes + groups.slices_each * groups.slice_bytes;
    codes_at_ = tensor.blocks ? groups.header_bytes : 0;
    header_at_ = has_codes() && !tensor.blocks ? groups.slice_bytes : 0;
  }

  int type, panels, columns;
  bool narrow;  // int8 inputs have a step for each 16, not for each 32

  MK_ANYWHERE bool has_codes() const { return type == MK_Q4 || type == MK_Q8; }
  MK_DEVICE const char* panel(int index) const {
    return data_ + least(index, panels - 1) * panel_bytes_;
  }

  // Piece `piece` of an input's floats: 4 rows of fp32, or 8 of a 16-bit type.
  MK_DEVICE const char* floats_at(const char* panel, int input, int piece) const {
    const uint32_t pieces = type == MK_F32 ? kTeam : kTeam / 2;
    return panel + (least(input, columns - 1) * pieces + piece) * 16;
  }

  // The first or the second four rows of a piece of 16-bit floats.
  MK_DEVICE Floats widened(const Words& piece, bool second) const {
    Floats values;
    MK_UNROLL for (int i = 0; i < 4; i++) {
      const auto bits = uint16_t(choose(second, piece[2 + i / 2], piece[i / 2]) >> i % 2 * 16);
      values[i] = type == MK_F16 ? widen(Half{bits}) : widen(BFloat{bits});
    }
    return values;
  }

  // A 4-bit octet has one line, which then stands for both.
  MK_DEVICE const char* codes_at(const char* panel, int octet, int member, int line) const {
    const uint32_t within = least(octet, last_octet_) & ((1 << group_shift_) - 1);
    const uint32_t lines = type == MK_Q4 ? within : 2 * within + line;
    return panel + (group(octet) + codes_at_ + 128 * lines + 16 * member);
  }

  MK_DEVICE OctetCodes codes(const char* panel, int octet, int member) const {
    return {{load<uint32_t>(codes_at(panel, octet, member, 0)),
             load<uint32_t>(codes_at(panel, octet, member, 1))}};
  }

  // What a matrix does not have is read from the start of the panel or group, and never used.
  MK_DEVICE GroupHeader header(const char* panel, int octet, int member) const {
    const uint32_t start = group(octet) + header_at_, zeros = !has_zeros_ ? 0 : wide_ ? 128 : 64;
    return {load<uint32_t>(panel + (start + 16 * (wide_ ? member : member / 2))),
            load<uint32_t, 1>(panel + (start + zeros + 4 * member))[0], bool(member % 2)};
  }

  MK_DEVICE float scale(const GroupHeader& header, int row) const {
    const uint32_t own = header.scales[row];
    const uint32_t pair = choose(header.odd, header.scales[2 + row / 2], header.scales[row / 2]);
    return wide_ ? bit_cast<float>(own) : widen(Half{uint16_t(pair >> row % 2 * 16)});
  }

  // In the terms of signed_quad().
  MK_DEVICE int zero(const GroupHeader& header, int row) const {
    return int8_t(choose(has_zeros_, header.zeros, nibbles_ & 0x08080808u) >> 8 * row);
  }

  // A row's codes for the first or the second four inputs, one in each byte.
  MK_DEVICE uint32_t quad(const OctetCodes& codes, bool second, int row) const {
    const uint32_t first = codes.lines[0][row];
    return choose(second, (first >> 4 & nibbles_) | (codes.lines[1][row] & bytes_),
                  first & (nibbles_ | bytes_));
  }

  // The same for dot4: 8-bit codes are less 128, as their zero points are.
  MK_DEVICE uint32_t signed_quad(const OctetCodes& codes, bool second, int row) const {
    return quad(codes, second, row) ^ (bytes_ & 0x80808080u);
  }

  // The weights of the octet's input `input`. A code in the low bits of 2^23 is already a float,
  // which saves a conversion that runs at a quarter of the speed of an addition, or less.
  MK_DEVICE Floats weights(const OctetCodes& codes, const GroupHeader& header, int input) const {
    constexpr uint32_t kWhole = 0x4b000000u;
    Floats values;
    MK_UNROLL for (int row = 0; row < 4; row++) {
      const uint32_t code = quad(codes, input >= 4, row) >> input % 4 * 8 & 255;
      const uint32_t origin = zero(header, row) + (bytes_ & 128);
      values[row] =
          (bit_cast<float>(kWhole | code) - bit_cast<float>(kWhole + origin)) * scale(header, row);
    }
    return values;
  }

 private:
  MK_DEVICE uint32_t group(int octet) const {
    return (least(octet, last_octet_) >> group_shift_) * group_bytes_;
  }

  bool wide_, has_zeros_;
  const char* data_;
  int64_t panel_bytes_;
  uint32_t nibbles_, bytes_;  // masks, of which one is zero
  int last_octet_, group_shift_;
  uint32_t group_bytes_, codes_at_, header_at_;  // a panel has 2^31 bytes at most
};

}  // namespace mk::gpu
