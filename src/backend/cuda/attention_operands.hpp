#pragma once

// The kernels that translate between an attention's operands and those of an AttentionProblem.

#include "backend/cuda/cudnn_plan.hpp"
#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

// Minus the largest bias among the keys that each query sees. cuDNN saves a row as one log-sum-exp,
// in which a bias of -1e9 on all keys would swallow the sum. The shift brings such a row back to 0.
void find_shifts(const Context& ctx, const AttentionProblem& problem, const AnyArray& bias,
                 const AnyArray& shifts);

// 1 where the attention's dropout mask keeps a weight, and else 0.
void draw_kept(const Context& ctx, const AttentionProblem& problem, uint64_t key,
               const AnyArray& kept);

// From cuDNN's statistics of the shifted scores to the op's normalisers, and back. Without a bias,
// `shifts` is empty.
void join_normalisers(const Context& ctx, const AttentionProblem& problem, const AnyArray& shifts,
                      const AnyArray& largest, const AnyArray& sums, const AnyArray& normalisers);
void find_log_sums(const Context& ctx, const AttentionProblem& problem, const AnyArray& shifts,
                   const AnyArray& normalisers, const AnyArray& log_sums);

}  // namespace lockstep::cuda
