#include "races.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <stdexcept>
#include <unordered_map>

#include "grid.h"

namespace emulator::races {
namespace {

// It goes up at every barrier and fence. An access at time 0 is none.
using Time = uint32_t;
Time now;

struct Access {
  Time time;
  uint32_t block : 21, thread : 10, is_atomic : 1;

  bool is_by(Actor actor) const { return block == actor.block && thread == actor.thread; }
};

// A write has to follow every read. The last two threads that read stand for them all.
struct Byte {
  Access write, reads[2];
};

constexpr uintptr_t kPageBytes = 1024;
std::unordered_map<uintptr_t, std::array<Byte, kPageBytes>> pages;

// For a block and a thread, or kEveryThread: the time before which its accesses are in the past.
using Past = std::map<std::pair<int, int>, Time>;
constexpr int kEveryThread = -1;

struct ThreadClock {
  Time lanes[kLanes];  // when it last met each, in __syncwarp
  Past acquired;       // since the last __syncthreads
  Past offered;        // by the atomics that it has read; its next fence acquires this
  Past released;       // by its last fence; its atomic writes pass this on
};

struct BlockClock {
  Time barrier;
  Past acquired;
  ThreadClock threads[kLanes * kLanes];
};

BlockClock clocks[kSeats];
std::map<const void*, Past> carried;  // by each atomic

// Threads may all set one flag in global memory, so two stores race only if they differ.
struct Rewrite {
  unsigned char before;
  std::string race;
};
std::map<const unsigned char*, Rewrite> rewrites;

void merge(Past& into, const Past& from) {
  for (const auto& [who, time] : from) into[who] = std::max(into[who], time);
}

bool holds(const Past& past, Access access) {
  for (const int thread : {kEveryThread, int(access.thread)}) {
    const auto found = past.find({int(access.block), thread});
    if (found != past.end() && access.time < found->second) return true;
  }
  return false;
}

bool precedes(Access earlier, Actor actor, bool is_shared) {
  const BlockClock& block = clocks[actor.seat];
  const ThreadClock& own = block.threads[actor.thread];
  if (earlier.time == 0) return true;
  if (earlier.block != actor.block) {
    if (is_shared) return true;  // the memory was another block's
  } else if (earlier.thread == actor.thread || earlier.time < block.barrier ||
             (earlier.thread / kLanes == actor.thread / kLanes &&
              earlier.time < own.lanes[earlier.thread % kLanes])) {
    return true;
  }
  return holds(block.acquired, earlier) || holds(own.acquired, earlier);
}

std::string describe(Access earlier, Actor actor, const char* what, const void* code) {
  return std::string("a data race: ") + what + " by thread " + std::to_string(earlier.thread) +
         (earlier.block == actor.block ? " of the same block" : " of another block") + ", at " +
         describe_code(code);
}

}  // namespace

bool is_watching;
std::string ignored_fence;

void begin_grid() {
  pages.clear(), carried.clear(), rewrites.clear();
  ++now;
}

void end_grid() {
  for (const auto& [address, rewrite] : rewrites) {
    if (*address != rewrite.before) throw std::runtime_error("emulator: " + rewrite.race);
  }
}

void begin_block(int seat) {
  clocks[seat].acquired.clear();
  for (ThreadClock& thread : clocks[seat].threads) {
    thread.acquired.clear(), thread.offered.clear(), thread.released.clear();
  }
}

void block_barrier(int seat) {
  BlockClock& block = clocks[seat];
  block.barrier = ++now;
  for (ThreadClock& thread : block.threads) {
    merge(block.acquired, thread.acquired);
    thread.acquired.clear();
  }
}

void warp_barrier(int seat, int warp, uint32_t lanes) {
  ThreadClock* threads = clocks[seat].threads + warp * kLanes;
  ++now;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int other = 0; other < kLanes; ++other) {
      if (lanes >> lane & lanes >> other & 1) threads[lane].lanes[other] = now;
    }
  }
}

void fence(Actor actor, Site site) {
  const std::string name = std::filesystem::path(site.file).filename();
  if (name + ":" + std::to_string(site.line) == ignored_fence) return;
  BlockClock& block = clocks[actor.seat];
  ThreadClock& own = block.threads[actor.thread];
  merge(own.acquired, own.offered);
  own.released = {{{actor.block, kEveryThread}, block.barrier},
                  {{actor.block, actor.thread}, ++now}};
  merge(own.released, block.acquired);
  merge(own.released, own.acquired);
}

void access(Actor actor, Kind kind, const void* address, size_t bytes, bool is_shared,
            const void* code) {
  const bool writes = kind == kWrite || kind == kAtomicWrite, is_atomic = kind >= kAtomicRead;
  const Access own{now, uint32_t(actor.block), uint32_t(actor.thread), is_atomic};
  const auto races_with = [&](Access earlier) {
    return !(earlier.is_atomic && is_atomic) && !precedes(earlier, actor, is_shared);
  };

  Byte* page = nullptr;
  for (auto* at = static_cast<const unsigned char*>(address); bytes; --bytes, ++at) {
    if (!page || uintptr_t(at) % kPageBytes == 0) page = pages[uintptr_t(at) / kPageBytes].data();
    Byte& byte = page[uintptr_t(at) % kPageBytes];
    if (races_with(byte.write)) {
      const std::string race = describe(byte.write, actor, "a write", code);
      if (kind != kWrite || byte.write.is_atomic || is_shared) fail(race, {nullptr, 0});
      rewrites.insert({at, {*at, race}});
    }
    if (writes) {
      for (const Access read : byte.reads) {
        if (races_with(read)) fail(describe(read, actor, "a read", code), {nullptr, 0});
      }
      byte.write = own;
    } else {
      if (!byte.reads[0].is_by(actor)) byte.reads[1] = byte.reads[0];
      byte.reads[0] = own;
    }
  }

  if (!is_atomic) return;
  ThreadClock& clock = clocks[actor.seat].threads[actor.thread];
  merge(clock.offered, carried[address]);
  if (writes) merge(carried[address], clock.released);
}

}  // namespace emulator::races

// What -fsanitize=thread makes a kernel call before each access. Under any sanitizer, GCC declares
// these itself, so the types must be its own.
#pragma GCC visibility push(default)
extern "C" {

#define NOTE(kind, bytes) \
  emulator::note_access(emulator::races::kind, address, bytes, __builtin_return_address(0))
#define HOOKS(bytes)                                               \
  void __tsan_read##bytes(void* address) { NOTE(kRead, bytes); }   \
  void __tsan_write##bytes(void* address) { NOTE(kWrite, bytes); } \
  void __tsan_volatile_read##bytes(void* address) { NOTE(kAtomicRead, bytes); }

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(void* address, long bytes) { NOTE(kRead, bytes); }
void __tsan_write_range(void* address, long bytes) { NOTE(kWrite, bytes); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

// The host's shared pointers and static variables.
uint32_t __tsan_atomic32_fetch_add(volatile void* address, uint32_t value, int order) {
  return __atomic_fetch_add(static_cast<volatile uint32_t*>(address), value, order);
}
uint8_t __tsan_atomic8_load(const volatile void* address, int order) {
  return __atomic_load_n(static_cast<const volatile uint8_t*>(address), order);
}
uint64_t __tsan_atomic64_load(const volatile void* address, int order) {
  return __atomic_load_n(static_cast<const volatile uint64_t*>(address), order);
}
}
#pragma GCC visibility pop
