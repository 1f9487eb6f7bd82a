#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

// NaN is the largest.
bool sorts_before(double a, double b) {
  return std::isnan(b) ? !std::isnan(a) : a < b;
}

double joined(Combine how, double earlier, double later) {
  const bool has_nan = std::isnan(earlier) || std::isnan(later);
  switch (how) {
    case Combine::add:
      return earlier + later;
    case Combine::multiply:
      return earlier * later;
    case Combine::maximum:
      return has_nan ? NAN : std::max(earlier, later);
    case Combine::minimum:
      return has_nan ? NAN : std::min(earlier, later);
    default:
      return later;
  }
}

}  // namespace

template <>
void ReferenceNode::compute(const Reduce& op) const {
  const int64_t length = in_shape(0)[1];
  const int64_t inner = in_shape(0)[2];
  for (int64_t at = 0; at < out_size(); ++at) {
    const double* line = &in(0)[at / inner * length * inner + at % inner];
    double result = line[0];
    for (int64_t i = 1; i < length; ++i) {
      result = joined(op.how, result, line[i * inner]);
    }
    out(0)[at] = cast_to_output(result);
    for (int64_t i = length - 1; i >= 0 && op.how != Combine::multiply; --i) {
      if (line[i * inner] == result || std::isnan(line[i * inner])) {
        out(1)[at] = static_cast<double>(i);
      }
    }
  }
}

template <>
void ReferenceNode::compute(const Scan& op) const {
  const int64_t inner = in_shape(0)[2];
  for (int64_t at = 0; at < out_size(); ++at) {
    const bool is_first = at / inner % in_shape(0)[1] == 0;
    out(0)[at] = is_first ? in(0)[at] : joined(op.how, out(0)[at - inner], in(0)[at]);
  }
}

template <>
void ReferenceNode::compute(const Sort& op) const {
  const int64_t length = in_shape(0)[1];
  for (int64_t first = 0; first < out_size(); first += length) {
    const double* row = &in(0)[first];
    std::vector<int64_t> places(length);
    std::iota(places.begin(), places.end(), 0);
    std::ranges::stable_sort(places, [&](int64_t a, int64_t b) {
      return op.descending ? sorts_before(row[b], row[a]) : sorts_before(row[a], row[b]);
    });
    for (int64_t i = 0; i < length; ++i) {
      out(0)[first + i] = row[places[i]];
      out(1)[first + i] = static_cast<double>(places[i]);
    }
  }
}

template <>
void ReferenceNode::compute(const Scatter& op) const {
  const int64_t width = in_shape(0)[1];
  out(0) = in(0);
  for (int64_t at = 0; at < std::ssize(in(2)); ++at) {
    if (const auto row = static_cast<int64_t>(in(1)[at / width]);
        row >= 0 && row < in_shape(0)[0]) {
      double& target = out(0)[row * width + at % width];
      target = joined(op.how, target, in(2)[at]);
    }
  }
}

}  // namespace lockstep
