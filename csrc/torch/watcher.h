// How an op, whose arguments cannot hold a function, gets its Watcher: `_C.watched` leaves it in
// the dictionary that Python keeps for each thread, which the CPU's and CUDA's objects both can
// see.
#pragma once

#include <Python.h>

// Python's header asks to come first.
#include "common/k_means_params.h"

namespace vqcore {

constexpr char kWatcherKey[] = "vqcore.watcher";

// Null if there is none.
inline const Watcher* watcher_of_this_thread() {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* capsule = PyDict_GetItemString(PyThreadState_GetDict(), kWatcherKey);
  const void* watcher = capsule ? PyCapsule_GetPointer(capsule, nullptr) : nullptr;
  PyGILState_Release(gil);
  return static_cast<const Watcher*>(watcher);
}

}  // namespace vqcore
