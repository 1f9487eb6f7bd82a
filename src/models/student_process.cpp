#include "models/student_process.hpp"

#include <algorithm>

namespace lockstep {

// The paper's recurrence in closed form. Of the n earlier values it needs only the sum and the sum
// of squares, and a product with a strictly lower triangle of ones gives those for every n.
ValueId predictive_log_density(Builder& b, const StudentProcess& process, ValueId z) {
  const auto [v, r, nu] = process;
  const Shape shape = b.shape(z);
  const int64_t length = shape[0];
  std::vector<float> counts(length);
  std::vector<float> triangle(length * length);
  for (int64_t position = 0; position < length; ++position) {
    counts[position] = static_cast<float>(position);
    std::fill_n(triangle.begin() + position * length, position, 1.0F);
  }
  const ValueId n = b.literal({length, 1, 1}, counts);
  const ValueId earlier = b.literal({length, length}, triangle);
  const auto sum_of_earlier = [&](ValueId x) {
    return b.reshape(b.apply(MatMul{}, {earlier, b.reshape(x, {length, -1})}), shape);
  };
  const ValueId sum = sum_of_earlier(z);
  const ValueId squares = sum_of_earlier(b.multiply(z, z));

  const ValueId own = b.subtract(v, r);
  const ValueId shared = b.multiply(n, r);
  const ValueId d = b.divide(r, b.add(own, shared));
  const ValueId k = b.subtract(v, b.multiply(shared, d));
  const ValueId m = b.add(nu, n);
  const ValueId mean = b.multiply(sum, d);
  const ValueId beta = b.divide(b.subtract(squares, b.multiply(mean, sum)), own);
  // variance = k (1 + (beta - n) / (m - 2)), in the form that stays accurate for a large nu.
  const ValueId m_less_2 = b.shift(m, -2);
  const ValueId excess = b.divide(b.subtract(beta, n), m_less_2);
  const ValueId spread = b.multiply(b.shift(excess, 1), b.multiply(k, m_less_2));

  const ValueId error = b.subtract(z, mean);
  const ValueId tail = b.map(Log1p{}, b.divide(b.multiply(error, error), spread));
  const ValueId weighted_tail = b.multiply(tail, b.shift(m, 1));
  const ValueId varying = b.add(weighted_tail, b.map(Log1p{}, excess));
  const ValueId log_k = b.map(Log{}, k);
  const ValueId fixed = b.subtract(b.map(LogStudentPeak{}, m), b.scale(log_k, 0.5));
  return b.add(b.scale(varying, -0.5), fixed);
}

}  // namespace lockstep
