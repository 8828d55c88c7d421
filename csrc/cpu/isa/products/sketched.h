// The tile product that skips dimensions. Its tiles are those of another product on the vectors'
// short sketches. The few codes that they leave get a closer look: a dot product of the whole
// vectors, with the codes in bytes and the rows in shorts.
#pragma once

#include "cpu/isa/products/rounded.h"
#include "cpu/isa/softmax.h"

namespace vqcore::cpu::VQCORE_ISA::sketched {

// A code's words lie together. Only `pack` sees the panel, whose codes it places side by side.
struct CodeBytes : Bytes {
  static VQ_INLINE void place_code(const uint32_t* from, int64_t words, int lane, uint32_t* panel) {
    __builtin_memcpy(panel + lane * words, from, words * sizeof(uint32_t));
  }
};

struct RowShorts : Bytes {
  using Element = int16_t;
  static constexpr float kRowLevels = 2047;
};

// Above all that a squared norm can lose to underflow.
constexpr float kLeastRestSquare = 0x1p-100f;

// Written so that compilers make it one multiply-add of shorts for each vector.
VQ_INLINE int32_t dot_shorts(const int16_t* row, const int8_t* code, int64_t dim) {
  int32_t sum = 0;
#pragma GCC unroll 2
  for (int64_t i = 0; i < dim; ++i) sum += row[i] * int16_t(code[i]);
  return sum;
}

// A vector whose unit is 0 is not screened, and its sketch proves nothing.
VQ_INLINE void write_sketches(const Sketch& sketch, const Vectors<float>& given, const float* units,
                              Scratch scratch, float* sketches) {
  const int64_t stride = round_up(given.dim, kDimPadding), dim = sketch.screen.codes.dim;
  float* embedded = reinterpret_cast<float*>(static_cast<Sketching*>(scratch.sketching) + 1);
  for (int first = 0; first < given.count; first += kTileRows) {
    const int count = lesser(kTileRows, given.count - first);
    float *out[kTileRows], squares[kTileRows];
    for (int r = 0; r < count; ++r) {
      Floats square{};
      const Ints is_screened = splat(-int32_t(units[first + r] > 0));
      given.for_each_part(first + r, [&](int64_t i, Floats part) {
        part = Floats(Ints(part) & is_screened);
        store(embedded + r * stride + i, part);
        square = multiply_add(part, part, square);
      });
      squares[r] = fold<float>(square, kSum);
      out[r] = sketches + (first + r) * dim;
    }
    softmax::weighted_sums<float>({embedded, stride, 1}, {sketch.basis, given.dim}, dim, out, count,
                                  Output::kSet, {});
    for (int r = 0; r < count; ++r) {
      Floats kept{};
      for (int64_t i = 0; i < dim; i += kLanes) {
        kept = multiply_add(load<Floats>(out[r] + i), load<Floats>(out[r] + i), kept);
      }
      const float rest = squares[r] * (1 + sketch.slack) - fold<float>(kept, kSum);
      const float half = __builtin_sqrtf(greater(rest, 0.f) + kLeastRestSquare) / 2;
      for (int64_t i = dim - kRestElements; i < dim; ++i) out[r][i] = half;
    }
  }
}

inline void sketch_codes(const Screen<float>& screen, int64_t first, int count, Scratch scratch,
                         float* sketches) {
  for (int done = 0; done < count; done += 2 * kTileRows) {
    const int own = lesser(2 * kTileRows, count - done);
    const Codes<float> codes =
        read_codes(screen.codes, first + done, own, static_cast<float*>(scratch.widened));
    const float* vectors[2 * kTileRows];
    float normalizers[2 * kTileRows];
    for (int r = 0; r < own; ++r) {
      vectors[r] = codes[r];
      normalizers[r] =
          screen.embedding.unit_codes ? normalizer<float>(screen.norms[first + done + r]) : 1;
    }
    write_sketches(
        *screen.sketch,
        {vectors, normalizers, own, codes.dim, screen.centre, float(screen.transform.scale)},
        screen.units + first + done, scratch, sketches + done * screen.sketch->screen.codes.dim);
  }
}

inline void round_rows(const Screen<float>& screen, RowBlock<float>& block) {
  VQCORE_ISA::round_rows<RowShorts>(screen, block);
  const Screen<float>& short_screen = screen.sketch->screen;
  Sketching& own = *static_cast<Sketching*>(block.scratch.sketching);
  const bool centres = screen.embedding.centres_rows;
  write_sketches(
      *screen.sketch,
      {block.rows, block.normalizer, block.count, screen.codes.dim,
       centres ? screen.centre : screen.origin, centres ? float(screen.transform.scale) : 1},
      block.unit, block.scratch, own.sketches);
  load_rows<float>(
      {short_screen, 0, 0, block.count, {}, {own.words, nullptr, nullptr}},
      [&](int r) { return own.sketches + r * short_screen.codes.dim; }, own.block);
  // A sketch is a little longer than its vector, and so may be just too long.
  for (int r = 0; r < block.count; ++r) {
    if (!own.block.is_screened(r)) block.unit[r] = 0;
  }
}

inline void score(const Screen<float>& screen, const RowBlock<float>& block, Upcoming upcoming,
                  Tile& tile) {
  const Screen<float>& short_screen = screen.sketch->screen;
  short_screen.product->score(short_screen, static_cast<Sketching*>(block.scratch.sketching)->block,
                              upcoming, tile);
}

inline float look_closer(const Screen<float>& screen, const RowBlock<float>& block, int r,
                         int64_t code) {
  const int64_t dim = screen.codes.dim;
  const int16_t* row =
      reinterpret_cast<const int16_t*>(block.scratch.words + r * word_stride<RowShorts>(dim));
  const int8_t* bytes =
      reinterpret_cast<const int8_t*>(screen.words + code * row_words<CodeBytes>(dim));
  const int32_t sum = int32_t(block.start[r]) + dot_shorts(row, bytes, dim);
  return screen.biases[code] - float(sum) * screen.units[code] * block.unit[r];
}

constexpr TileProduct<float> kProduct{kTileRows,
                                      kChunkCodes,
                                      row_words<CodeBytes>,
                                      rounded::pack<CodeBytes, float>,
                                      round_rows,
                                      score,
                                      nullptr,
                                      kLanes,
                                      look_closer};

}  // namespace vqcore::cpu::VQCORE_ISA::sketched
