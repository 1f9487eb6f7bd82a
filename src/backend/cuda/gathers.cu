// Gathering rows of a table, and the scatter that is its gradient. To scatter, the positions with
// equal indices are linked into a chain, which one thread sums first to last. Rows that no index
// names cost nothing.

#include "backend/cuda/accumulate.cuh"
#include "backend/cuda/copies.hpp"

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

// For an instruction whose input 1 holds the indices, and input `terms` a row for each.
struct ChainPlan {
  int terms;
  int64_t rows;
  int64_t places;
  int64_t columns;
  Operand links;

  ChainPlan(int64_t table_rows, int terms_input, Setup& setup)
      : terms(terms_input),
        rows(table_rows),
        places(setup.in(1).size()),
        columns(setup.in(terms).size() / places),
        links(setup.scratch_for<ChainLink>(places)) {}

  int64_t blocks() const { return ceil_div(places * columns, block_threads); }

  Chains link(const Context& ctx) const {
    const Chains chains = {places, columns, ctx.in(terms), ctx.in(1).as<int32_t>(),
                           ctx.array(links).as<ChainLink>()};
    launch_threads(link_places, ctx.stream, places, rows, chains.indices, chains.links);
    return chains;
  }
};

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
  const ChainPlan plan(op.table[0], 0, setup);
  return {[=](const Context& ctx) {
    ctx.stream.clear(ctx.out(0).data, ctx.out(0).bytes);
    launch_blocks(write_chains, ctx.stream, plan.blocks(), plan.link(ctx), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const ScatterAdd& /*op*/, Setup& setup) {
  const ChainPlan plan(setup.in(0).shape[0], 2, setup);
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
  const ChainPlan plan(op.rows, 0, setup);
  return {[=](const Context& ctx) {
    launch_blocks(add_chains, ctx.stream, plan.blocks(), plan.link(ctx),
                  GradientSums(ctx, op, plan.rows * plan.columns));
  }};
}

}  // namespace lockstep::cuda
