// Compares our wgmma layouts with CuTe's, on the host. It prints how many places differ in each.
#include <cstdio>
#include <cute/tensor.hpp>

// CuTe's own header comes first.
#include "cuda/search/packed.h"
#include "cuda/search/products/wgmma_descriptor.h"
#include "wgmma_layouts.h"

int main() {
  using namespace cute;
  using Atom = GMMA::Layout_K_SW64_Atom<half_t>;
  alignas(1024) static half_t memory[128 * 32];
  const Tensor tile = make_tensor(make_smem_ptr(memory), tile_to_shape(Atom{}, Shape<_128, _32>{}));

  int packed = 0, read = 0, sums = 0;
  for (int vector = 0; vector < 128; ++vector) {
    for (int depth = 0; depth < 32; ++depth) {
      const int offset = int(&tile(vector, depth) - memory);
      packed += offset != 8 * vqcore::cuda::swizzled(vector, depth / 8) + depth % 8;
      const uint64_t descriptor = vqcore::cuda::wgmma::descriptor(4096 + depth / 16 * 32);
      read += 4096 + 2u * offset != emulator::operand_address(descriptor, vector, depth % 16);
    }
  }
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 64; ++i) {
      const emulator::Place place = emulator::place_of_sum(thread, i);
      sums += GMMA::CLayout_64x128{}(thread, i) != place.row + 64 * place.column;
    }
  }

  // On the host CuTe has no address to put in a descriptor, and says so.
  GmmaDescriptor expected =
      GMMA::make_gmma_desc<GMMA::Major::K>(local_tile(tile, Shape<_128, _16>{}, make_coord(0, 0)));
  expected.bitfield.start_address_ = 0x25400 >> 4;
  const int descriptor = expected.desc_ != vqcore::cuda::wgmma::descriptor(0x25400);
  std::printf("\npacked %d, read %d, sums %d, descriptor %d\n", packed, read, sums, descriptor);
}
