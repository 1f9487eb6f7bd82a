// Rows of a table, and their gradient. For that the places with one index are linked into a chain,
// and the first of each chain sums it, first to last. Rows that nobody read cost nothing.

#include "backend/cuda/copies.hpp"
#include "backend/cuda/sinks.cuh"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL gather_rows(int64_t packs, int64_t rows, int64_t columns, Floats table,
                   Array<int32_t> indices, Floats y) {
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

KERNEL gather_integers(int64_t count, int64_t rows, int64_t columns, Floats table,
                       Array<int32_t> indices, Floats y) {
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
  Floats dy;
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

KERNEL write_chains(Chains chains, Floats dtable) {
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
KERNEL scatter_chains(Chains chains, Floats y) {
  int64_t at = 0;
  float total = 0;
  if (chains.sum(thread_index(), at, total)) {
    store_one(y, at, load_one(y, at) + total);
  }
}

// All threads that write store the same value.
KERNEL flag_bad_indices(int64_t count, int64_t rows, Chains chains, Floats y) {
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

  ChainPlan(int64_t table_rows, int terms_input, Preparation& at)
      : terms(terms_input),
        rows(table_rows),
        places(at.in(1).size()),
        columns(at.in(terms).size() / places),
        links(at.scratch_for<ChainLink>(places)) {}

  int64_t blocks() const { return ceil_div(places * columns, block_threads); }

  Chains link(const Call& call) const {
    const Chains chains = {places, columns, call.in(terms), call.in(1).as<int32_t>(),
                           call.floats(links).as<ChainLink>()};
    launch_threads(link_places, call.stream, places, rows, chains.indices, chains.links);
    return chains;
  }
};

}  // namespace

template <>
Task prepare(const Gather& /*op*/, Preparation& at) {
  const int64_t rows = at.in(0).shape[0];
  const int64_t columns = at.in(0).size() / rows;
  const bool has_floats = is_float(at.in(0).dtype);
  const int width = has_floats ? width_for(columns) : 1;
  const auto kernel = has_floats ? FOR_WIDTH(gather_rows, width) : gather_integers;
  const int64_t packs = at.out(0).size() / width;
  return {[=](const Call& call) {
    launch_threads(kernel, call.stream, packs, rows, columns, call.in(0), call.in(1).as<int32_t>(),
                   call.out(0));
  }};
}

template <>
Task prepare(const GatherGrad& op, Preparation& at) {
  const ChainPlan plan(op.table[0], 0, at);
  return {[=](const Call& call) {
    call.stream.clear(call.out(0).data, call.out(0).bytes);
    launch_blocks(write_chains, call.stream, plan.blocks(), plan.link(call), call.out(0));
  }};
}

template <>
Task prepare(const ScatterAdd& /*op*/, Preparation& at) {
  const ChainPlan plan(at.in(0).shape[0], 2, at);
  const StridedCopy copy({{at.in(0).size()}, {1}}, at.instruction.layer);
  return {[=](const Call& call) {
    copy.enqueue(call.stream, call.in(0), call.out(0));
    const Chains chains = plan.link(call);
    launch_blocks(scatter_chains, call.stream, plan.blocks(), chains, call.out(0));
    launch_threads(flag_bad_indices, call.stream, plan.places * plan.columns, plan.rows, chains,
                   call.out(0));
  }};
}

Task prepare_gradient_rows(const AddGradient& op, Preparation& at) {
  const ChainPlan plan(op.rows, 0, at);
  return {[=](const Call& call) {
    launch_blocks(add_chains, call.stream, plan.blocks(), plan.link(call),
                  GradientSums(call, op, plan.rows * plan.columns));
  }};
}

}  // namespace lockstep::cuda
