#include "models/student_process.hpp"

#include <algorithm>

namespace lockstep {

// The recurrence in closed form: all that it needs of the n earlier values is their sum and the sum
// of their squares, and one product with a triangle of ones gives those for every n.
ValueId predictive_log_density(Builder& c, const StudentProcess& process, ValueId z) {
  const auto [v, r, nu] = process;
  const Shape shape = c.shape(z);
  const int64_t places = shape[0];
  std::vector<float> counts(places);
  std::vector<float> triangle(places * places);
  for (int64_t place = 0; place < places; ++place) {
    counts[place] = static_cast<float>(place);
    std::fill_n(triangle.begin() + place * places, place, 1.0F);
  }
  const ValueId n = c.literal({places, 1, 1}, counts);
  const ValueId earlier = c.literal({places, places}, triangle);
  const auto sum_of_earlier = [&](ValueId x) {
    return c.reshape(c.apply(MatMul{}, {earlier, c.reshape(x, {places, -1})}), shape);
  };
  const ValueId sum = sum_of_earlier(z);
  const ValueId squares = sum_of_earlier(c.multiply(z, z));

  const ValueId own = c.subtract(v, r);
  const ValueId shared = c.multiply(n, r);
  const ValueId d = c.divide(r, c.add(own, shared));
  const ValueId k = c.subtract(v, c.multiply(shared, d));
  const ValueId m = c.add(nu, n);
  const ValueId mean = c.multiply(sum, d);
  const ValueId beta = c.divide(c.subtract(squares, c.multiply(mean, sum)), own);
  // variance = k (1 + (beta - n) / (m - 2)), in the form that stays accurate for a large nu.
  const ValueId m_less_2 = c.shift(m, -2);
  const ValueId excess = c.divide(c.subtract(beta, n), m_less_2);
  const ValueId spread = c.multiply(c.shift(excess, 1), c.multiply(k, m_less_2));

  const ValueId error = c.subtract(z, mean);
  const ValueId tail = c.map(Log1p{}, c.divide(c.multiply(error, error), spread));
  const ValueId weighted_tail = c.multiply(tail, c.shift(m, 1));
  const ValueId varying = c.add(weighted_tail, c.map(Log1p{}, excess));
  const ValueId log_k = c.map(Log{}, k);
  const ValueId fixed = c.subtract(c.map(LogStudentPeak{}, m), c.scale(log_k, 0.5));
  return c.add(c.scale(varying, -0.5), fixed);
}

}  // namespace lockstep
