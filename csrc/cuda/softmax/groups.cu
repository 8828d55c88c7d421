// Checks the classes and targets, and sorts by them.
#include "cuda/softmax/groups.h"

// A bad index must stop a release build too.
#undef NDEBUG
#include <cassert>

namespace vqcore::cuda {
namespace {

int64_t member_count(const SoftmaxLayer& layer, const SoftmaxTargets* targets) {
  return layer.weight[kWordLevel].count + (targets ? layer.hidden.count : 0);
}

// One thread for each word, then one for each row.
__global__ void __launch_bounds__(kBlock)
    label_kernel(const int64_t* word_class, int64_t classes, int64_t words, SoftmaxTargets targets,
                 int64_t count, int64_t* labels) {
  const int64_t index = thread_in_grid();
  if (index >= count) return;
  if (index < words) {
    const int64_t number = word_class[index];
    assert(number >= 0 && number < classes && "word_class must be from 0 to the last class");
    labels[index] = number;
  } else if (const int64_t target = targets.words[index - words]; target != targets.ignore_index) {
    assert(target >= 0 && target < words && "target must be from 0 to the last word");
    labels[index] = classes + word_class[target];
  } else {
    labels[index] = 2 * classes;
  }
}

}  // namespace

SoftmaxSort::SoftmaxSort(const SoftmaxLayer& layer, const SoftmaxTargets* targets, Runtime& runtime)
    : sorter_({nullptr, layer.real, 1, member_count(layer, targets), 0, 0, 0},
              2 * layer.weight[kClassLevel].count + 1, runtime) {
  const int64_t classes = layer.weight[kClassLevel].count, words = layer.weight[kWordLevel].count;
  const int64_t count = member_count(layer, targets);
  int64_t* labels;
  labels_ = allocate(runtime, array(labels, count));
  launch(label_kernel, ceil_div(count, kBlock), kBlock, 0, runtime.stream(), layer.word_class,
         classes, words, targets ? *targets : SoftmaxTargets{}, count, labels);
  groups_ = {sorter_.sort({labels, nullptr, nullptr, nullptr}), labels, classes, words};
}

}  // namespace vqcore::cuda
