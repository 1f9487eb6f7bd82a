#pragma once

#include "lockstep/graph/builder.hpp"

namespace lockstep {

// An exchangeable Student-t process for each latent dimension. All three are {D}.
struct StudentProcess {
  ValueId variance;            // v
  ValueId covariance;          // r, between two positions of a sequence
  ValueId degrees_of_freedom;  // nu
};

// For each value of z {length, sequences, D}, its log density given those before it.
ValueId predictive_log_density(Builder& b, const StudentProcess& process, ValueId z);

}  // namespace lockstep
