#include "import/aten/call.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

template <class Kind>
const Kind& held(const Argument& given, const char* kind) {
  const auto* value = std::get_if<Kind>(&given.value);
  if (value == nullptr) {
    refuse("one of its arguments is not {}", kind);
  }
  return *value;
}

int64_t clamped(int64_t value) {
  return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX);
}

}  // namespace

const Argument& Call::argument(size_t i) const {
  if (i >= node->arguments.size()) {
    refuse("it lacks argument {}", i);
  }
  return node->arguments[i];
}

bool Call::has(size_t i) const {
  return i < node->arguments.size() && !std::holds_alternative<std::monostate>(argument(i).value);
}

bool Call::is_tensor(size_t i) const {
  return has(i) && std::holds_alternative<Reference>(argument(i).value);
}

int64_t Call::as_integer(const Argument& given) const {
  const bool* truth = std::get_if<bool>(&given.value);
  return truth != nullptr ? int64_t{*truth} : held<Size>(given, "an integer").at(rows);
}

double Call::as_number(const Argument& given) const {
  const double* real = std::get_if<double>(&given.value);
  return real != nullptr ? *real : static_cast<double>(as_integer(given));
}

Proxy Call::as_tensor(const Argument& given) const {
  if (const auto* reference = std::get_if<Reference>(&given.value)) {
    return resolve(*reference);
  }
  const DType whole = std::holds_alternative<bool>(given.value) ? DType::boolean : DType::i64;
  return importing::scalar(as_number(given),
                           std::holds_alternative<double>(given.value) ? DType::f32 : whole);
}

Proxy Call::tensor(size_t i) const {
  return as_tensor(argument(i));
}

std::vector<Proxy> Call::tensors(size_t i) const {
  std::vector<Proxy> all;
  for (const Argument& item : held<std::vector<Argument>>(argument(i), "a list")) {
    all.push_back(std::holds_alternative<std::monostate>(item.value) ? Proxy() : as_tensor(item));
  }
  return all;
}

double Call::number(size_t i) const {
  return as_number(argument(i));
}

int64_t Call::wide_integer(size_t i) const {
  return as_integer(argument(i));
}

int64_t Call::integer(size_t i) const {
  return clamped(wide_integer(i));
}

Ints Call::ints(size_t i) const {
  const auto* list = has(i) ? std::get_if<std::vector<Argument>>(&argument(i).value) : nullptr;
  if (list == nullptr) {
    return has(i) ? Ints(1, integer(i)) : Ints();
  }
  Ints all(list->size());
  std::ranges::transform(*list, all.begin(), [&](auto& item) { return clamped(as_integer(item)); });
  return all;
}

std::vector<double> Call::numbers(size_t i) const {
  const auto& list = held<std::vector<Argument>>(argument(i), "a list");
  std::vector<double> all(list.size());
  std::ranges::transform(list, all.begin(), [&](auto& item) { return as_number(item); });
  return all;
}

std::string Call::text(size_t i) const {
  return held<std::string>(argument(i), "text");
}

uint64_t Call::random_key(size_t i) const {
  const auto seed = static_cast<uint64_t>(net == nullptr ? 0 : net->model.recipe().seed);
  return static_cast<uint64_t>(wide_integer(i)) + seed * 0x9e3779b97f4a7c15U;
}

const ResultType& Call::result(size_t k) const {
  if (k >= node->results.size() || !node->results[k]) {
    refuse("it lacks result {}", k);
  }
  return *node->results[k];
}

Shape Call::shape(size_t k) const {
  Shape extents;
  for (const Size& extent : result(k).shape) {
    extents.push_back(extent.at(rows));
  }
  importing::check_shape(extents);
  return extents;
}

DType Call::dtype(size_t k) const {
  return result(k).dtype;
}

Proxy constant_proxy(importing::Tracer& tracer, const Tensor& tensor) {
  constexpr int64_t max_folded = 1 << 20;
  std::vector<double> values;
  if (element_count(tensor.shape) <= max_folded) {
    visit_dtype(tensor.dtype,
                [&]<class T>() { values.assign(tensor.as<T>().begin(), tensor.as<T>().end()); });
  }
  // Constants are folded in double, which holds no larger integer exactly.
  const auto is_huge = [&](double x) {
    return tensor.dtype == DType::i64 && std::abs(x) >= 0x1p53;
  };
  if (std::ssize(values) < element_count(tensor.shape) || std::ranges::any_of(values, is_huge)) {
    return tracer.proxy(tracer.builder.literal(tensor));
  }
  return importing::make_constant(tensor.dtype, tensor.shape, std::move(values));
}

Tensor narrowed(Tensor tensor, DType dtype) {
  if (tensor.dtype == dtype) {
    return tensor;
  }
  Tensor narrow = Tensor::zeros(dtype, tensor.shape);
  visit_dtype(tensor.dtype, [&]<class From>() {
    visit_dtype(dtype, [&]<class To>() {
      std::ranges::transform(tensor.as<From>(), narrow.as<To>().begin(), cast_to<To, From>);
    });
  });
  return narrow;
}

}  // namespace lockstep::aten
