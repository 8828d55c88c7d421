// Registers the hierarchical softmax's kernels: check, allocate, launch. Schemas are in
// vqcore/ops/softmax.py.
#include <algorithm>
#include <tuple>

#include "torch/recycling.h"
#include "torch/registration.h"

namespace vqcore {
namespace {

RowsArgument weight_argument(const Tensor& weight, const char* name, const RowsArgument& hidden) {
  hidden.require_same_device(weight, name);
  if (weight.dim() != 2 || weight.size(0) == 0 || weight.size(1) != hidden.dim()) {
    refuse(name, " must have at least one row, as long as hidden's rows, got shapes ",
           shape_of(weight), " and ", hidden.shape());
  }
  require_few_enough_codes(weight.size(0), name);
  return {weight, name, false};
}

// The layer's tensors, checked, and kept alive where they had to be copied. `widest_result` is the
// most values a row that the op returns, which is checked before anything is copied.
struct LayerArguments {
  LayerArguments(const Tensor& hidden_tensor, const Tensor& class_weight, const Tensor& word_weight,
                 const Tensor& word_class_tensor, const OptionalTensor& class_bias,
                 const OptionalTensor& word_bias, int64_t widest_result)
      : hidden(hidden_tensor, "hidden", false),
        weight{weight_argument(class_weight, "class_weight", hidden),
               weight_argument(word_weight, "word_weight", hidden)},
        working(working_dtype(hidden.dtype(), working_dtype(weight[kClassLevel].dtype(),
                                                            weight[kWordLevel].dtype()))),
        real(scalar_type_of(working)) {
    require_within_limit(each_row(widest_result), "a result");
    const Shape classes = weight[kClassLevel].row_shape(), words = weight[kWordLevel].row_shape();
    bias[kClassLevel] = hidden.converted(class_bias, "class_bias", classes, real);
    bias[kWordLevel] = hidden.converted(word_bias, "word_bias", words, real);
    word_class = hidden.converted(word_class_tensor, "word_class", words, ScalarType::Long);
  }

  SoftmaxLayer layer() const {
    return {hidden.rows(),
            {weight[kClassLevel].rows(), weight[kWordLevel].rows()},
            {data_or_null<void>(bias[kClassLevel]), data_or_null<void>(bias[kWordLevel])},
            data_or_null<int64_t>(word_class),
            working};
  }

  // The shape of a result with `count` values a row.
  Shape each_row(int64_t count) const {
    Shape shape = hidden.shape();
    shape.back() = count;
    return shape;
  }

  Shape loss_shape(int64_t reduction) const {
    require(reduction >= 0 && reduction <= int64_t(Reduction::kSum), "unknown reduction ",
            reduction);
    return Reduction(reduction) == Reduction::kNone ? hidden.row_shape() : Shape{};
  }

  RowsArgument hidden, weight[kLevels];
  Dtype working;
  ScalarType real;
  OptionalTensor bias[kLevels], word_class;
};

SavedLogits saved_logits(const Tensor& saved) {
  return {saved.data_ptr(), saved.size(saved.dim() - 1) - SavedLogits::kFirstLogit};
}

std::tuple<Tensor, Tensor, Tensor> cross_entropy(Tensor hidden, Tensor class_weight,
                                                 Tensor word_weight, Tensor word_class,
                                                 OptionalTensor class_bias,
                                                 OptionalTensor word_bias, Tensor target,
                                                 int64_t ignore_index, int64_t reduction,
                                                 int64_t class_logits, int64_t word_logits) {
  const auto [fewest, most] = std::minmax(class_logits, word_logits);
  require(fewest >= 0 && most <= kMaxCodes, "a row can save from 0 to ", kMaxCodes, " logits");
  const LayerArguments in(hidden, class_weight, word_weight, word_class, class_bias, word_bias,
                          SavedLogits::kFirstLogit + most);
  target = *in.hidden.converted(target, "target", in.hidden.row_shape(), ScalarType::Long);
  Tensor loss = in.hidden.make(in.loss_shape(reduction), in.real);
  Tensor class_saved =
      in.hidden.make(in.each_row(SavedLogits::kFirstLogit + class_logits), in.real);
  Tensor word_saved = in.hidden.make(in.each_row(SavedLogits::kFirstLogit + word_logits), in.real);
  launch(backend().cross_entropy, in.hidden,
         {in.layer(),
          {target.const_data_ptr<int64_t>(), ignore_index, Reduction(reduction)},
          {saved_logits(class_saved), saved_logits(word_saved)},
          loss.mutable_data_ptr()});
  return {loss, class_saved, word_saved};
}

// A gradient that is not wanted comes back with shape (0,).
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> cross_entropy_backward(
    Tensor hidden, Tensor class_weight, Tensor word_weight, Tensor word_class,
    OptionalTensor class_bias, OptionalTensor word_bias, Tensor target, Tensor class_saved,
    Tensor word_saved, Tensor grad_loss, int64_t ignore_index, int64_t reduction, bool for_hidden,
    bool for_class_weight, bool for_word_weight, OptionalTensor word_places) {
  const LayerArguments in(hidden, class_weight, word_weight, word_class, class_bias, word_bias, 1);
  target = *in.hidden.converted(target, "target", in.hidden.row_shape(), ScalarType::Long);
  grad_loss = *in.hidden.matching(grad_loss, "grad_loss", in.loss_shape(reduction), in.real);
  word_places = in.hidden.matching(word_places, "word_places", in.weight[kWordLevel].row_shape(),
                                   ScalarType::Long);
  for (Tensor* saved : {&class_saved, &word_saved}) {
    const int64_t width = saved->dim() ? shape_of(*saved).back() : 0;
    *saved = *in.hidden.matching(*saved, "the saved logits",
                                 in.each_row(greater(width, SavedLogits::kFirstLogit)), in.real);
  }

  const auto gradient = [](const RowsArgument& of, bool wanted) {
    return of.make(wanted ? of.shape() : Shape{0}, of.tensor().scalar_type());
  };
  const auto data = [](const Tensor& grad) { return grad.numel() ? grad.data_ptr() : nullptr; };
  Tensor grad_hidden = gradient(in.hidden, for_hidden);
  Tensor grad_class_weight = gradient(in.weight[kClassLevel], for_class_weight);
  Tensor grad_word_weight = for_word_weight ? recycled_like(in.weight[kWordLevel])
                                            : gradient(in.weight[kWordLevel], false);
  Tensor grad_class_bias = in.hidden.make(in.weight[kClassLevel].row_shape(), in.real);
  Tensor grad_word_bias = in.hidden.make(in.weight[kWordLevel].row_shape(), in.real);
  launch(backend().cross_entropy_backward, in.hidden,
         {in.layer(),
          {target.const_data_ptr<int64_t>(), ignore_index, Reduction(reduction)},
          {saved_logits(class_saved), saved_logits(word_saved)},
          grad_loss.const_data_ptr(),
          data(grad_hidden),
          {data(grad_class_weight), data(grad_word_weight)},
          {data(grad_class_bias), data(grad_word_bias)},
          data_or_null<int64_t>(word_places)});
  return {grad_hidden, grad_class_weight, grad_word_weight, grad_class_bias, grad_word_bias};
}

std::tuple<Tensor, Tensor> top_words(Tensor hidden, Tensor class_weight, Tensor word_weight,
                                     Tensor word_class, OptionalTensor class_bias,
                                     OptionalTensor word_bias, int64_t k) {
  const LayerArguments in(hidden, class_weight, word_weight, word_class, class_bias, word_bias, k);
  require(k >= 1 && k <= word_weight.size(0), "k must be from 1 to the number of words, ",
          word_weight.size(0), ", got ", k);
  Tensor log_probs = in.hidden.make(in.each_row(k), in.real);
  Tensor words = in.hidden.make(in.each_row(k), ScalarType::Long);
  launch(backend().top_words, in.hidden,
         {in.layer(), k, log_probs.mutable_data_ptr(), words.mutable_data_ptr<int64_t>()});
  return {log_probs, words};
}

}  // namespace

VQCORE_REGISTER(VQCORE_LIBRARY, VQCORE_DISPATCH_KEY, library) {
  library.impl("_cross_entropy", TORCH_BOX(&cross_entropy));
  library.impl("_cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
  library.impl("_top_words", TORCH_BOX(&top_words));
}

}  // namespace vqcore
