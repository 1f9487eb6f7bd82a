// Gathering rows of a table, and the scatter that is its gradient. To scatter, the positions with
// equal indices are linked into a chain, which one thread sums first to last. Rows that no index
// names cost nothing.

#include "backend/cuda/add_gradient.cuh"
#include "backend/cuda/copies.hpp"
#include "backend/cuda/fuse_classifier.hpp"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL gather_rows(int64_t packs, int64_t rows, int64_t columns, AnyArray table,
                   Array<int32_t> indices, AnyArray y) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * Width;
  const int32_t row = indices[at / columns];
  Pack<Width> values;
  for (int i = 0; i < Width; ++i) {
    values[i] = NAN;
  }
  if (row >= 0 && row < rows) {
    values = load<Width>(table, row * columns + at % columns);
  }
  store(y, at, values);
}

KERNEL gather_integers(int64_t count, int64_t rows, int64_t columns, AnyArray table,
                       Array<int32_t> indices, AnyArray y) {
  const int64_t at = thread_index();
  if (at >= count) {
    return;
  }
  if (const int32_t row = indices[at / columns]; row >= 0 && row < rows) {
    store_from(y, at, load_as<int64_t>(table, row * columns + at % columns));
  } else {
    store_from(y, at, NAN);
  }
}

struct ChainLink {
  int64_t next;  // the number of places, at the end of a chain
  bool starts;
};

// A search ends at the nearest equal index, so all take at most places x distinct indices steps.
KERNEL link_places(int64_t places, int64_t rows, Array<int32_t> indices, Array<ChainLink> links) {
  const int64_t place = thread_index();
  if (place >= places) {
    return;
  }
  const int32_t row = indices[place];
  int64_t before = place - 1;
  while (before >= 0 && indices[before] != row) {
    --before;
  }
  int64_t next = place + 1;
  while (next < places && indices[next] != row) {
    ++next;
  }
  links[place] = {next, before < 0 && row >= 0 && row < rows};
}

struct Chains {
  int64_t places;
  int64_t columns;
  AnyArray dy;
  Array<int32_t> indices;
  Array<ChainLink> links;

  // For an element of dy: false unless its place starts a chain.
  __device__ bool sum(int64_t element, int64_t& place_in_table, float& total) const {
    const int64_t first = element / columns;
    if (first >= places || !links[first].starts) {
      return false;
    }
    const int64_t column = element % columns;
    total = 0;
    for (int64_t place = first; place < places; place = links[place].next) {
      total += load_one(dy, place * columns + column);
    }
    place_in_table = indices[first] * columns + column;
    return true;
  }
};

KERNEL write_chains(Chains chains, AnyArray dtable) {
  int64_t at = 0;
  float total = 0;
  if (chains.sum(thread_index(), at, total)) {
    store_one(dtable, at, total);
  }
}

KERNEL add_chains(Chains chains, GradientSums sums) {
  int64_t at = 0;
  float total = 0;
  const bool has_sum = chains.sum(thread_index(), at, total);
  sums.note_largest(has_sum ? sums.add(at, total, sums.inverse_quantum(), 0) : 0);
}

// `y` starts as a copy of the table. One thread writes each element, so no atomic is needed.
KERNEL scatter_chains(Chains chains, AnyArray y) {
  int64_t at = 0;
  float total = 0;
  if (chains.sum(thread_index(), at, total)) {
    store_one(y, at, load_one(y, at) + total);
  }
}

// All threads that write store the same value.
KERNEL flag_bad_indices(int64_t count, int64_t rows, Chains chains, AnyArray y) {
  if (thread_index() < count) {
    if (const int32_t row = chains.indices[thread_index() / chains.columns];
        row < 0 || row >= rows) {
      store_one(y, thread_index() % chains.columns, NAN);
    }
  }
}

// A GatherGrad's result without the rows that no index names.
struct SparseRows {
  Array<int32_t> slots;  // for each row of the table: 0, or 1 + the place that starts its chain
  Array<float> sums;     // {places, columns}, written only at those places
};

// `slots` starts as zeros.
KERNEL collect_chains(Chains chains, SparseRows sparse) {
  int64_t at = 0;
  float total = 0;
  if (chains.sum(thread_index(), at, total)) {
    sparse.sums[thread_index()] = total;
    if (at % chains.columns == 0) {
      sparse.slots[at / chains.columns] = static_cast<int32_t>(1 + thread_index() / chains.columns);
    }
  }
}

// The terms of an element are added in fp32 first, so that it is rounded to quanta only once.
struct TiedGradient {
  int64_t columns;
  AnyArray dense;
  SparseRows lookups[max_fused_lookups] = {};

  __device__ float operator[](int64_t element) const {
    const int64_t row = element / columns;
    float total = load_one(dense, element);
#pragma unroll
    for (const SparseRows& lookup : lookups) {
      if (const int32_t slot = lookup.slots.data == nullptr ? 0 : lookup.slots[row]; slot > 0) {
        total += lookup.sums[element + (slot - 1 - row) * columns];
      }
    }
    return total;
  }
};

// For an instruction whose input `terms` holds a row for each index in input `indices`.
struct ChainPlan {
  int terms;
  int indices;
  int64_t rows;
  int64_t places;
  int64_t columns;
  Operand links;

  ChainPlan(int64_t table_rows, int terms_input, int indices_input, Setup& setup)
      : terms(terms_input),
        indices(indices_input),
        rows(table_rows),
        places(setup.in(indices).size()),
        columns(setup.in(terms).size() / places),
        links(setup.scratch_for<ChainLink>(places)) {}

  int64_t blocks() const { return ceil_div(places * columns, block_threads); }

  Chains link(const Context& ctx) const {
    const Chains chains = {places, columns, ctx.in(terms), ctx.in(indices).as<int32_t>(),
                           ctx.array(links).as<ChainLink>()};
    launch_threads(link_places, ctx.stream, places, rows, chains.indices, chains.links);
    return chains;
  }
};

// See fuse_tied_embedding_gradient().
Kernel tied_gradient_kernel(const AddGradient& op, Setup& setup) {
  struct Lookup {
    ChainPlan plan;
    Operand slots;
    Operand sums;
  };
  const int dense = static_cast<int>(setup.instruction.inputs.size()) - 1;
  const int64_t count = setup.in(dense).size();
  std::vector<Lookup> lookups;
  for (int dy = 0; dy < dense; dy += 2) {
    const ChainPlan plan(op.rows, dy, dy + 1, setup);
    const Operand slots = setup.scratch_for<int32_t>(op.rows);
    const Operand sums = setup.scratch_for<float>(setup.in(dy).size());
    lookups.push_back({plan, slots, sums});
  }
  return {[=](const Context& ctx) {
    TiedGradient gradient = {count / op.rows, ctx.in(dense)};
    for (size_t i = 0; i < lookups.size(); ++i) {
      const auto& [plan, slots, sums] = lookups[i];
      const SparseRows sparse = {ctx.array(slots).as<int32_t>(), ctx.array(sums).as<float>()};
      ctx.stream.clear(sparse.slots.data, sparse.slots.bytes);
      launch_blocks(collect_chains, ctx.stream, plan.blocks(), plan.link(ctx), sparse);
      gradient.lookups[i] = sparse;
    }
    add_whole_gradient(ctx, op, count, gradient);
  }};
}

}  // namespace

template <>
Kernel make_kernel(const Gather& /*op*/, Setup& setup) {
  const int64_t rows = setup.in(0).shape[0];
  const int64_t columns = setup.in(0).size() / rows;
  const bool has_floats = is_float(setup.in(0).dtype);
  const int width = has_floats ? width_for(columns) : 1;
  const auto kernel = has_floats ? FOR_WIDTH(gather_rows, width) : gather_integers;
  const int64_t packs = setup.out(0).size() / width;
  return {[=](const Context& ctx) {
    launch_threads(kernel, ctx.stream, packs, rows, columns, ctx.in(0), ctx.in(1).as<int32_t>(),
                   ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const GatherGrad& op, Setup& setup) {
  const ChainPlan plan(op.table[0], 0, 1, setup);
  return {[=](const Context& ctx) {
    ctx.stream.clear(ctx.out(0).data, ctx.out(0).bytes);
    launch_blocks(write_chains, ctx.stream, plan.blocks(), plan.link(ctx), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const ScatterAdd& /*op*/, Setup& setup) {
  const ChainPlan plan(setup.in(0).shape[0], 2, 1, setup);
  const StridedCopy copy({{setup.in(0).size()}, {1}}, setup.instruction.layer);
  return {[=](const Context& ctx) {
    copy.enqueue(ctx.stream, ctx.in(0), ctx.out(0));
    const Chains chains = plan.link(ctx);
    launch_blocks(scatter_chains, ctx.stream, plan.blocks(), chains, ctx.out(0));
    launch_threads(flag_bad_indices, ctx.stream, plan.places * plan.columns, plan.rows, chains,
                   ctx.out(0));
  }};
}

Kernel gradient_rows_kernel(const AddGradient& op, Setup& setup) {
  if (setup.instruction.inputs.size() > 2) {
    return tied_gradient_kernel(op, setup);
  }
  const ChainPlan plan(op.rows, 0, 1, setup);
  return {[=](const Context& ctx) {
    launch_blocks(add_chains, ctx.stream, plan.blocks(), plan.link(ctx),
                  GradientSums(ctx, op, plan.rows * plan.columns));
  }};
}

}  // namespace lockstep::cuda
