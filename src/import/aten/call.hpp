#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "import/aten/file.hpp"
#include "import/aten/step_totals.hpp"
#include "import/proxy.hpp"
#include "lockstep/nn/net.hpp"

// How one ATen op becomes nodes of our graph. A Lowering reads the op's arguments from a Call, by
// their place in the op's schema, and returns its results.

namespace lockstep::aten {

using importing::Axes;
using importing::Ints;
using importing::Proxy;

// The caller casts each to the type that the file declares, and checks its shape. One that
// Call::wants() denies may be left undefined.
struct Results : std::vector<Proxy> {
  using std::vector<Proxy>::vector;
  Results(Proxy only) { push_back(std::move(only)); }  // NOLINT(google-explicit-constructor)
};

// Every accessor refuses an argument of another kind, so a damaged file cannot crash a lowering.
class Call : public importing::Tracer {
 public:
  using Tracer::Tracer;

  bool has(size_t i) const;  // false for None
  bool is_tensor(size_t i) const;
  Proxy tensor(size_t i) const;  // a number becomes a scalar: boolean, i64 or f32
  Proxy operand(size_t i) { return cast(tensor(i), dtype()); }  // in the first result's type
  std::vector<Proxy> tensors(size_t i) const;                   // None stays undefined
  double number(size_t i) const;
  int64_t integer(size_t i) const;  // clamped to +-2^31, so that a product of two cannot overflow
  int64_t wide_integer(size_t i) const;
  bool flag(size_t i) const { return has(i) && wide_integer(i) != 0; }
  Ints ints(size_t i) const;  // clamped too; a single integer gives one, and None gives none
  std::vector<double> numbers(size_t i) const;
  std::string text(size_t i) const;
  uint64_t random_key(size_t i) const;  // from a stream's number and the recipe's seed

  // What the file declares of result k.
  Shape shape(size_t k = 0) const;
  DType dtype(size_t k = 0) const;
  bool wants(size_t k) const { return k < wanted.size() && wanted[k]; }

  Net* net = nullptr;  // null in the tests of single ops
  int64_t rows = 1;
  StepTotals totals;
  bool asserts = false;  // whether the nodes without results are lowered
  const AtenGraph* graph = nullptr;
  const AtenNode* node = nullptr;
  std::vector<bool> wanted;                        // by result: whether anything reads it
  std::function<Proxy(const Reference&)> resolve;  // an input, a tensor or an earlier result

 private:
  const Argument& argument(size_t i) const;
  const ResultType& result(size_t k) const;
  Proxy as_tensor(const Argument& given) const;
  double as_number(const Argument& given) const;
  int64_t as_integer(const Argument& given) const;
};

using Lowering = std::function<Results(Call&)>;

// By op, as "add" for all its overloads, or as "pow.Scalar" for one. Each *_ops.cpp has a list.
using Lowerings = std::map<std::string, Lowering>;
Lowerings pointwise_lowerings();
Lowerings view_lowerings();
Lowerings reduction_lowerings();
Lowerings index_lowerings();
Lowerings layer_lowerings();
Lowerings step_lowerings();

// Null for an op that has none.
const Lowering* find_lowering(const std::string& op);

// Lowers the nodes that `results` need, and those that assert. `leaf` gives the fields, the tensors
// and the seed. `ready` gets result i as soon as it exists.
void lower_graph(Call& call, const AtenGraph& graph, const std::vector<Reference>& results,
                 const std::function<Proxy(const Reference&)>& leaf,
                 const std::function<void(size_t i, const Proxy&)>& ready);

// A small tensor as a constant that can be folded, and a large one as a Literal.
Proxy constant_proxy(importing::Tracer& tracer, const Tensor& tensor);

// A tensor as read_safetensors() gave it, in the type that graphs compute in.
Tensor narrowed(Tensor tensor, DType dtype);

}  // namespace lockstep::aten
