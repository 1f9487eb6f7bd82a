#pragma once

#include "lockstep/graph/builder.hpp"

namespace lockstep {

// An exchangeable Student-t process for each latent dimension. All three are {D}.
struct StudentProcess {
  ValueId variance;    // v
  ValueId covariance;  // r, between two places of a sequence
  ValueId freedom;     // nu
};

// From z {places, sequences, D}: the log density of each value, given those before it.
ValueId predictive_log_density(Builder& c, const StudentProcess& process, ValueId z);

}  // namespace lockstep
