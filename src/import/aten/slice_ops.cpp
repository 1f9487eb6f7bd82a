// Ops that read or write a part of a tensor: slices, diagonals, their gradients, and padding.

#include <algorithm>
#include <numeric>

#include "import/aten/term.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

// ---- The parts. Each reads its arguments from place i on. Given a Proxy that is only a shape, it
// tells where the part's elements lie.

// (dim, start, end, step)
Proxy slice_part(const Call& c, const Proxy& x, size_t i) {
  const int axis = x.axis(c.integer(i));
  const int64_t extent = x.shape[axis];
  const auto bound = [&](size_t at, int64_t otherwise) {
    const int64_t named = c.has(at) ? c.integer(at) : otherwise;
    return std::clamp<int64_t>(named < 0 ? named + extent : named, 0, extent);
  };
  const int64_t first = bound(i + 1, 0);
  const int64_t end = std::max(bound(i + 2, extent), first);
  const int64_t step = c.integer(i + 3);
  if (step < 1) {
    refuse("it has a step of {}", step);
  }
  return sliced(x, axis, first, (end - first + step - 1) / step, step);
}

// (dim, index). The axis stays, with extent 1.
Proxy select_part(const Call& c, const Proxy& x, size_t i) {
  const int axis = x.axis(c.integer(i));
  const int64_t index = c.integer(i + 1);
  return sliced(x, axis, index < 0 ? index + x.shape[axis] : index, 1);
}

// (offset, dim1, dim2)
Proxy diagonal_part(const Call& c, const Proxy& x, size_t i) {
  const int64_t offset = c.integer(i);
  const Axes pair = x.axes({c.integer(i + 1), c.integer(i + 2)});
  Axes order = axes_from(0, x.rank());
  std::erase_if(order, [&](int axis) { return axis == pair[0] || axis == pair[1]; });
  order.insert(order.end(), pair.begin(), pair.end());
  const Proxy matrices = permute(x, order);
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const int64_t count =
      std::max<int64_t>(std::min(matrices.extent(-2) - row, matrices.extent(-1) - column), 0);
  Proxy square = sliced(sliced(matrices, -2, row, count), -1, column, count);
  square.strides[x.rank() - 2] += square.strides.back();
  square.shape.pop_back();
  square.strides.pop_back();
  return view(x, square.shape, square.strides, square.first);
}

using Part = Proxy (*)(const Call&, const Proxy&, size_t);

// ---- Writing a part

// Floats in the graph, with zeros around them.
Proxy among_zeros(Call& c, const Proxy& part, const Proxy& place, const Shape& shape) {
  const ViewGrad op = {{place.shape, place.strides, place.first}, shape};
  return c.apply(op, {part});
}

// The axis of which `place` is a range, if there is one.
std::optional<int> ranged_axis(const Proxy& place, const Shape& shape) {
  if (place.shape.size() != shape.size() || place.strides != dense_strides(shape)) {
    return std::nullopt;
  }
  const auto axis = std::ranges::mismatch(place.shape, shape).in1 - place.shape.begin();
  return axis < place.rank() ? std::optional(static_cast<int>(axis)) : std::nullopt;
}

// x, with `source` at `place`.
Proxy overwritten(Call& c, const Proxy& x, const Proxy& source, const Proxy& place) {
  if (place.size() == 0) {
    return x;
  }
  Proxy part = c.reshape(source, place.shape);
  if (place.size() == x.size() && is_row_major(place)) {
    return part;
  }
  if (uniform(x) && uniform(x) == uniform(part)) {
    return x;
  }
  const bool folds = x.constant && part.constant && x.size() <= onnx_max_constant_elements / 2;
  const bool has_kernel = is_float(x.dtype) && !folds;  // ViewGrad takes only floats
  if (has_kernel && uniform(x) == 0.0) {
    return among_zeros(c, part, place, x.shape);
  }
  if (const std::optional<int> axis = ranged_axis(place, x.shape)) {
    const int64_t first = place.first / place.strides[*axis];
    const int64_t end = first + place.shape[*axis];
    const Proxy before = sliced(x, *axis, 0, first);
    const Proxy after = sliced(x, *axis, end, x.shape[*axis] - end);
    return c.concat({before, part, after}, *axis);
  }
  if (has_kernel) {
    const Term inside(c, among_zeros(c, broadcast(scalar(1), part.shape), place, x.shape));
    const Term outside = keep_where(Term(c, x), !inside);
    return outside + Term(c, among_zeros(c, part, place, x.shape));
  }
  // Each element is taken from the elements of x, followed by those of the part.
  c.count_folded(x.size());
  std::vector<double> sources(x.size());
  std::iota(sources.begin(), sources.end(), 0.0);
  for (int64_t i = 0; i < place.size(); ++i) {
    sources[place.first + strided_index(place.shape, place.strides, i)] =
        static_cast<double>(x.size() + i);
  }
  const Proxy old = c.reshape(x, {-1});
  const Proxy written = c.reshape(part, {-1});
  return c.take(c.concat({old, written}, 0), 0,
                make_constant(DType::i64, x.shape, std::move(sources)));
}

// (self, src, the part...)
Lowering scatter_into(Part part) {
  return [=](Call& c) {
    const Proxy x = c.operand(0);
    return overwritten(c, x, c.operand(1), part(c, Proxy{{x.shape}}, 2));
  };
}

// (grad_output, input_sizes, the part...)
Lowering gradient_of(Part part) {
  return [=](Call& c) {
    const Proxy zeros = broadcast(scalar(0, c.dtype()), c.shape());
    return overwritten(c, zeros, c.operand(0), part(c, Proxy{{c.shape()}}, 2));
  };
}

// (self, pad, value). `pad` has (before, after) for the last axes, from the last one back.
Results padded_with_constant(Call& c) {
  const Ints counts = c.ints(1);
  const Proxy fill = operand(c, 2);
  const Shape shape = c.shape();
  Proxy x = c.operand(0);
  if (counts.size() % 2 != 0 || counts.size() > 2 * shape.size() || x.rank() != std::ssize(shape)) {
    refuse("its padding does not fit its input");
  }
  if (x.size() == 0) {
    return broadcast(fill, shape);
  }
  const bool has_kernel = is_float(x.dtype) && !x.constant && uniform(fill) == 0.0;
  Proxy place = {{shape}};
  for (size_t i = 0; i < counts.size(); i += 2) {
    const int axis = x.rank() - 1 - static_cast<int>(i / 2);
    const int64_t cut = std::max<int64_t>(-counts[i], 0);
    x = sliced(x, axis, cut, x.shape[axis] - cut + std::min<int64_t>(counts[i + 1], 0));
    const int64_t before = std::max<int64_t>(counts[i], 0);
    if (x.size() == 0) {
      return broadcast(fill, shape);
    }
    if (has_kernel) {
      place = sliced(place, axis, before, x.shape[axis]);
    } else {
      x = c.pad(x, axis, before, std::max<int64_t>(counts[i + 1], 0), fill);
    }
  }
  return has_kernel && x.shape != shape ? among_zeros(c, x, place, shape) : x;
}

// ---- Sums of slices' gradients. A loop that reads x[:, t] gives x the gradient
// ((g0 + g1) + g2) + ..., where each term is as large as x and nearly all zeros.

bool is_slice_gradient(const AtenNode* node) {
  return node != nullptr &&
         (node->op == "select_backward.default" || node->op == "slice_backward.default");
}

// If the node adds a slice's gradient to anything, which of its arguments that gradient is.
std::optional<size_t> added_slice(Call& c, const AtenNode* node) {
  if (node == nullptr || node->op != "add.Tensor" || node->arguments.size() != 3) {
    return std::nullopt;
  }
  const auto* alpha = std::get_if<Size>(&node->arguments[2].value);
  for (const size_t i : {1, 0}) {
    if (alpha != nullptr && alpha->at(c.rows) == 1 && is_slice_gradient(producer(c, *node, i))) {
      return i;
    }
  }
  return std::nullopt;
}

// Whether a later node adds a further slice's gradient to the current one.
bool sum_goes_on(Call& c) {
  const AtenNode* end = c.graph->nodes.data() + c.graph->nodes.size();
  return std::any_of(c.node + 1, end, [&](const AtenNode& later) {
    const bool reads = producer(c, later, 0) == c.node || producer(c, later, 1) == c.node;
    return reads && added_slice(c, &later);
  });
}

// Ranges along one axis of a tensor that is zero elsewhere.
class Ranges {
 public:
  explicit Ranges(Call& c) : c_(c), shape_(c.shape()), dtype_(c.dtype()) {}

  // Adds the gradient that `node` places. False if it lies along another axis or overlaps a range.
  bool add(const AtenNode& node) {
    return read_node(c_, node, [&] {
      const Part part = node.op == "select_backward.default" ? select_part : slice_part;
      const Proxy place = part(c_, Proxy{{c_.shape()}}, 2);
      const std::optional<int> axis = ranged_axis(place, shape_);
      if (c_.shape() != shape_ || place.size() == 0 || !axis || (added_ > 0 && *axis != axis_)) {
        return false;
      }
      axis_ = *axis;
      return insert(place.first / place.strides[axis_],
                    c_.reshape(c_.cast(c_.tensor(0), dtype_), place.shape));
    });
  }

  int64_t added() const { return added_; }

  Proxy joined() const {
    std::vector<Proxy> parts;
    int64_t end = 0;
    const auto fill_until = [&](int64_t next) {
      parts.push_back(broadcast(scalar(0, dtype_), with_extent(shape_, axis_, next - end)));
    };
    for (const auto& [first, part] : parts_) {
      fill_until(first);
      parts.push_back(part);
      end = first + part.shape[axis_];
    }
    fill_until(shape_[axis_]);
    return c_.concat(parts, axis_);
  }

 private:
  bool insert(int64_t first, const Proxy& part) {
    const auto after = parts_.lower_bound(first + part.shape[axis_]);
    const auto last = after == parts_.begin() ? parts_.end() : std::prev(after);
    if (last == parts_.end() || last->first + last->second.shape[axis_] <= first) {
      parts_.emplace(first, part);
    } else if (last->first == first && last->second.shape == part.shape) {
      last->second = Term(c_, last->second) + Term(c_, part);
    } else {
      return false;
    }
    ++added_;
    return true;
  }

  Call& c_;
  Shape shape_;
  DType dtype_;
  int axis_ = 0;
  int64_t added_ = 0;
  std::map<int64_t, Proxy> parts_;  // by their first index
};

}  // namespace

// The partial sums were lowered as usual. Nothing reads them now, so they are removed later.
std::optional<Proxy> joined_slice_gradients(Call& c) {
  if (!added_slice(c, c.node) || sum_goes_on(c)) {
    return std::nullopt;
  }
  Ranges ranges(c);
  std::vector<Term> others;
  const auto take = [&](const AtenNode& sum, size_t i) {
    const AtenNode* term = producer(c, sum, i);
    if (!is_slice_gradient(term) || !ranges.add(*term)) {
      others.push_back(read_node(c, sum, [&] { return operand(c, i); }));
    }
  };
  const AtenNode* sum = c.node;
  while (const std::optional<size_t> slice = added_slice(c, sum)) {
    take(*sum, *slice);
    const AtenNode* rest = producer(c, *sum, 1 - *slice);
    if (!added_slice(c, rest)) {
      take(*sum, 1 - *slice);
    }
    sum = rest;
  }
  if (ranges.added() < 2) {
    return std::nullopt;
  }
  return std::accumulate(others.begin(), others.end(), Term(c, ranges.joined()));
}

Lowerings slice_lowerings() {
  return {
      {"slice", [](Call& c) { return slice_part(c, c.tensor(0), 1); }},
      {"select", [](Call& c) { return select_part(c, c.tensor(0), 1); }},
      {"diagonal", [](Call& c) { return diagonal_part(c, c.tensor(0), 1); }},
      {"slice_scatter", scatter_into(slice_part)},
      {"select_scatter", scatter_into(select_part)},
      {"diagonal_scatter", scatter_into(diagonal_part)},
      {"slice_backward", gradient_of(slice_part)},
      {"select_backward", gradient_of(select_part)},
      {"diagonal_backward", gradient_of(diagonal_part)},
      {"constant_pad_nd", padded_with_constant},
  };
}

}  // namespace lockstep::aten::pointwise
