// Scratch arrays, cut from one allocation: on small inputs each call to the allocator shows.
#pragma once

#include <vector>

#include "common/backend.h"

namespace vqcore::cuda {

using Workspace = std::shared_ptr<void>;

template <class T>
struct Array {
  T*& pointer;
  int64_t count;

  int64_t bytes() const { return round_up(count * int64_t(sizeof(T)), 256); }
};

template <class T>
Array<T> array(T*& pointer, int64_t count) {
  return {pointer, count};
}

// Points each array at uninitialised memory, for as long as the result lives.
template <class... T>
[[nodiscard]] Workspace allocate(Runtime& runtime, Array<T>... arrays) {
  if (runtime.checks_allocations()) {
    const auto parts = std::make_shared<std::vector<Workspace>>();
    ((parts->push_back(runtime.allocate(greater<int64_t>(arrays.count * sizeof(T), 1))),
      arrays.pointer = static_cast<T*>(parts->back().get())),
     ...);
    return parts;
  }
  Workspace workspace = runtime.allocate((arrays.bytes() + ...));
  char* next = static_cast<char*>(workspace.get());
  ((arrays.pointer = reinterpret_cast<T*>(next), next += arrays.bytes()), ...);
  return workspace;
}

}  // namespace vqcore::cuda
