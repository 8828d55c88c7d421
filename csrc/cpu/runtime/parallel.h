// Work that rounds is cut into tasks by its shape alone, so the thread count changes no result.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "common/backend.h"

namespace vqcore::cpu {

// Unwinds an op after Ctrl-C.
struct Interrupted {};

// Calls task(i) for each i in [0, count). Threads take the next one as they come free.
template <class Task>
void for_each_task(Runtime& runtime, int64_t count, Task task) {
  std::atomic<int64_t> next{0};
  std::exception_ptr failure;
  std::once_flag first_failure;
  const auto worker = [&] {
    try {
      for (int64_t i; (i = next++) < count;) {
        if (runtime.interrupted()) throw Interrupted{};
        task(i);
      }
    } catch (...) {
      next = count;
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  };
  if (count > 1) {
    runtime.run_workers(int(lesser<int64_t>(count, runtime.threads())), std::ref(worker));
  } else {
    worker();
  }
  if (failure) std::rethrow_exception(failure);
}

// About what it takes to pay for waking a thread.
constexpr int64_t kTaskCycles = 40'000;

// How many items make a task, as a multiple of `step`.
inline int64_t task_size(int64_t cycles_per_item, int64_t step = 1) {
  return round_up(ceil_div(kTaskCycles, greater<int64_t>(cycles_per_item, 1)), step);
}

// Calls task(begin, end) for ranges of `size` that cover [0, count).
template <class Task>
void for_each_range(Runtime& runtime, int64_t count, int64_t size, Task task) {
  for_each_task(runtime, ceil_div(count, size),
                [&](int64_t i) { task(i * size, lesser(count, (i + 1) * size)); });
}

// Many problems get a thread each. A few take turns, and use all threads inside.
template <class Task>
void for_each_problem(Runtime& runtime, int64_t batch, Task task) {
  if (batch > 1 && batch >= 4 * runtime.threads()) return for_each_task(runtime, batch, task);
  for (int64_t problem = 0; problem < batch; ++problem) task(problem);
}

}  // namespace vqcore::cpu
