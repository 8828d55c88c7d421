#include "hopper.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "grid.h"
#include "tensor_core.h"

namespace emulator {
namespace {

constexpr int kSums = 64, kWarpgroup = 4, kPieceBytes = 16;

struct Barrier {
  int arrivals, pending, pending_bytes = 0;
  uint32_t phase = 0;

  void end_phase_if_done() {
    if (pending > 0 || pending_bytes != 0) return;
    pending = arrivals, ++phase;
  }
};

struct BulkCopy {
  void* shared;
  const void* global;
  int bytes;
  Barrier* barrier;
};

// One instruction's sums, for one warp, while their registers hold poison.
struct Sums {
  float* registers[kLanes];
  float values[kLanes][kSums];
  int last_group;
};

struct Reading {
  uint32_t begin, end;
  int group;
};

struct Warp {
  std::deque<Sums> sums;
  std::vector<Reading> readings;
  int committed_groups = 0, registers = 0;
  bool is_fenced = false;
};

std::map<const uint64_t*, Barrier> barriers;
std::deque<BulkCopy> bulk_copies;
std::map<int, Warp> warps;

// For each piece of shared memory: 1 + the thread that has written it and not fenced since, or 0.
std::vector<uint16_t> unfenced_writers;
std::map<int, std::vector<uint32_t>> unfenced_pieces;

int own_warp() { return threadIdx.x / kLanes; }

Barrier& barrier_at(const uint64_t* address, Site site) {
  const auto found = barriers.find(address);
  if (found == barriers.end()) fail("an mbarrier that was never initialised", site);
  return found->second;
}

void require_unread(const void* shared, int bytes, Site site) {
  const uint32_t begin = shared_address(shared);
  for (const auto& [index, warp] : warps) {
    for (const Reading& reading : warp.readings) {
      if (begin < reading.end && reading.begin < begin + bytes) {
        fail("a copy into shared memory that a wgmma may still read", site);
      }
    }
  }
}

// Runs `work` once, when the whole warp has come.
template <class Operand, class Work>
void for_whole_warp(Operand operand, Site site, Work work) {
  require_architecture(90, "this instruction", site);
  struct Call {
    Operand operand;
    Work& work;
    Site site;
  } call{operand, work, site};
  const Collective collective = [](void* const calls[], uint32_t lanes) {
    Call& first = *static_cast<Call*>(calls[__builtin_ctz(lanes)]);
    if (lanes != kAllLanes || blockDim.x % (kWarpgroup * kLanes)) {
      fail("an instruction for a whole warpgroup, with threads missing", first.site);
    }
    first.work(warps[own_warp()],
               [=](int lane) { return static_cast<Call*>(calls[lane])->operand; });
  };
  meet_warp(kAllLanes, collective, &call, site);
}

template <int kVectors>
std::array<uint16_t[16], kVectors> read_operand(Warp& warp, uint64_t descriptor, int first,
                                                Site site) {
  std::array<uint16_t[16], kVectors> vectors;
  Reading reading{UINT32_MAX, 0, warp.committed_groups};
  for (int vector = 0; vector < kVectors; ++vector) {
    for (int depth = 0; depth < 16; depth += kPieceBytes / 2) {
      const uint32_t address = operand_address(descriptor, first + vector, depth);
      const unsigned char* piece = shared_memory() + (address - kFirstSharedAddress);
      require_shared_row(piece, site);
      if (address / kPieceBytes < unfenced_writers.size() &&
          unfenced_writers[address / kPieceBytes]) {
        fail("a wgmma reads what cp.async wrote, with no proxy fence between them", site);
      }
      std::memcpy(&vectors[vector][depth], piece, kPieceBytes);
      reading = {std::min(reading.begin, address), std::max(reading.end, address + kPieceBytes),
                 reading.group};
    }
  }
  warp.readings.push_back(reading);
  return vectors;
}

template <class RegistersOf>
Sums& sums_in_flight(Warp& warp, RegistersOf registers_of, Site site) {
  for (Sums& sums : warp.sums) {
    if (sums.registers[0] == registers_of(0)) return sums;
  }
  if (!warp.is_fenced) fail("a wgmma on sums that were in use, with no wgmma.fence since", site);
  Sums& sums = warp.sums.emplace_back();
  for (int lane = 0; lane < kLanes; ++lane) {
    std::copy_n(sums.registers[lane] = registers_of(lane), kSums, sums.values[lane]);
    poison(sums.registers[lane], sizeof(sums.values[lane]));
  }
  return sums;
}

}  // namespace

void begin_asynchronous_work() {
  barriers.clear(), bulk_copies.clear(), warps.clear();
  unfenced_writers.clear(), unfenced_pieces.clear();
}

bool land_bulk_copy() {
  if (bulk_copies.empty()) return false;
  const auto copy = bulk_copies.begin() + random_word() % bulk_copies.size();
  std::memcpy(copy->shared, copy->global, copy->bytes);
  copy->barrier->pending_bytes -= copy->bytes;
  copy->barrier->end_phase_if_done();
  bulk_copies.erase(copy);
  return true;
}

bool has_asynchronous_work() {
  return !bulk_copies.empty() || std::any_of(warps.begin(), warps.end(),
                                             [](auto& warp) { return !warp.second.sums.empty(); });
}

void note_copy_started(const void* shared, Site site) { require_unread(shared, kPieceBytes, site); }

void note_copy_landed(const void* shared) {
  if (barriers.empty()) return;  // a kernel with none has no use for the record
  const uint32_t piece = shared_address(shared) / kPieceBytes;
  if (piece >= unfenced_writers.size()) unfenced_writers.resize(2 * piece);
  unfenced_writers[piece] = uint16_t(threadIdx.x + 1);
  unfenced_pieces[threadIdx.x].push_back(piece);
}

void fence_async_proxy() {
  for (const uint32_t piece : std::exchange(unfenced_pieces[threadIdx.x], {})) {
    if (unfenced_writers[piece] == threadIdx.x + 1) unfenced_writers[piece] = 0;
  }
}

uint32_t shared_address(const void* shared) {
  return uint32_t(static_cast<const unsigned char*>(shared) - shared_memory()) +
         kFirstSharedAddress;
}

void mbarrier_init(uint64_t* barrier, int arrivals, Site site) {
  require_architecture(90, "this mbarrier", site);
  require_shared_row(barrier - shared_address(barrier) / 8 % 2, site);
  barriers[barrier] = {arrivals, arrivals};
}

void mbarrier_arrive(uint64_t* address, int expected_bytes, Site site) {
  Barrier& barrier = barrier_at(address, site);
  if (barrier.pending-- == 0) fail("more arrivals than the mbarrier's phase takes", site);
  barrier.pending_bytes += expected_bytes;
  const uint32_t phase = barrier.phase;
  barrier.end_phase_if_done();
  if (barrier.phase != phase) let_waiters_go_first();
}

void mbarrier_wait(uint64_t* address, uint32_t parity, Site site) {
  const Barrier& barrier = barrier_at(address, site);
  wait_until([&] { return barrier.phase % 2 != parity; }, site);
}

void copy_bulk(void* shared, const void* global, int bytes, uint64_t* barrier, Site site) {
  require_shared_row(shared, site);
  require_shared_row(static_cast<char*>(shared) + bytes - kPieceBytes, site);
  if (uintptr_t(global) % kPieceBytes) fail("a misaligned global address", site);
  require_unread(shared, bytes, site);
  poison(shared, bytes);
  bulk_copies.push_back({shared, global, bytes, &barrier_at(barrier, site)});
}

void set_registers(int count, Site site) {
  for_whole_warp(0, site, [&](Warp& warp, auto) {
    if (count % 8 || count < 24 || count > 256) fail("a number of registers out of range", site);
    warp.registers = count;
    int total = 0;
    for (const auto& [index, each] : warps) total += each.registers * kLanes;
    if (total > int(65536 / blockDim.x / 8 * 8 * blockDim.x)) {
      fail("more registers than the block was launched with", site);
    }
  });
}

void wgmma_fence(Site site) {
  for_whole_warp(0, site, [](Warp& warp, auto) { warp.is_fenced = true; });
}

// The operands are read at once, and may not change until the wait. So both ends are checked.
void wgmma_m64n128k16(float (&registers)[kSums], uint64_t a, uint64_t b, Site site) {
  for_whole_warp(&registers[0], site, [&](Warp& warp, auto registers_of) {
    Sums& sums = sums_in_flight(warp, registers_of, site);
    sums.last_group = warp.committed_groups;
    const int first_thread = own_warp() % kWarpgroup * kLanes;
    const int first_row = place_of_sum(first_thread, 0).row;
    const auto rows = read_operand<16>(warp, a, first_row, site);
    const auto columns = read_operand<128>(warp, b, 0, site);
    float d[128][16];
    const auto for_each_sum = [&](auto visit) {
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < kSums; ++i) {
          const Place place = place_of_sum(first_thread + lane, i);
          visit(sums.values[lane][i], d[place.column][place.row - first_row]);
        }
      }
    };
    for_each_sum([](float& sum, float& placed) { placed = sum; });
    add_products(d, rows.data(), columns.data(), 128);
    for_each_sum([](float& sum, float& placed) { sum = placed; });
  });
}

void wgmma_commit(Site site) {
  for_whole_warp(0, site, [](Warp& warp, auto) { ++warp.committed_groups; });
}

void wgmma_wait(int pending_groups, Site site) {
  for_whole_warp(0, site, [&](Warp& warp, auto) {
    const int done = warp.committed_groups - pending_groups;
    const auto is_read = [&](const Reading& reading) { return reading.group < done; };
    warp.readings.erase(std::remove_if(warp.readings.begin(), warp.readings.end(), is_read),
                        warp.readings.end());
    for (auto sums = warp.sums.begin(); sums != warp.sums.end();) {
      if (sums->last_group >= done) {
        ++sums;
        continue;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        std::copy_n(sums->values[lane], kSums, sums->registers[lane]);
      }
      sums = warp.sums.erase(sums);
      warp.is_fenced = false;
    }
  });
}

}  // namespace emulator
