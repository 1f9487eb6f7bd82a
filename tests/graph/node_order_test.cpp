#include "lockstep/graph/node_order.hpp"

#include <boost/test/unit_test.hpp>
#include <map>

#include "lockstep/core/random.hpp"
#include "lockstep/graph/builder.hpp"

using namespace lockstep;

namespace {

// A seeded formula with shared subexpressions. `order` decides which operand is built first.
class RandomFormula {
 public:
  RandomFormula(int seed, int order) : seed_(seed), order_(order) {
    made_[0] = graph.add_input({3}, DType::f32);
    result = term(terms);
  }

  Graph graph;
  ValueId result = no_value;

 private:
  static constexpr uint32_t terms = 40;

  ValueId term(uint32_t number) {
    if (!made_.contains(number)) {
      RandomSequence random(seed_, number);
      const auto earlier = [&] { return number - 1 - random.below(std::min(number, 6U)); };
      const int64_t operands[] = {earlier(), earlier()};
      const int64_t first = order_.below(2);
      term(operands[first]);
      term(operands[1 - first]);
      Builder b(graph);
      const ValueId product = b.multiply(made_[operands[0]], made_[operands[1]]);
      made_[number] = number % 5 == 0 ? b.sum(product, 0, 1) : product;
    }
    return made_[number];
  }

  uint64_t seed_;
  RandomSequence order_;
  std::map<int64_t, ValueId> made_;
};

// Each node's op, and the places of the nodes that it reads. It throws if one of those comes later.
std::string listing(const Graph& graph) {
  std::map<ValueId, size_t> places = {{graph.inputs[0], 0}};
  std::string text;
  for (const Node& node : graph.nodes) {
    text += op_name(node.op);
    for (const ValueId id : node.inputs) {
      text += " " + std::to_string(places.at(id));
    }
    text += "\n";
    for (const ValueId id : node.outputs) {
      places.emplace(id, places.size());
    }
  }
  return text;
}

std::string listing_with_gradient(RandomFormula formula) {
  Graph& graph = formula.graph;
  canonicalize_order(graph, 0, {formula.result});
  const ValueId seed = Builder(graph).constant(1, graph.shape(formula.result));
  differentiate(graph, formula.result, seed, graph.inputs, [](int, ValueId) {});
  return listing(graph);
}

}  // namespace

BOOST_AUTO_TEST_SUITE(node_order)

BOOST_AUTO_TEST_CASE(the_order_of_evaluation_changes_neither_the_forward_nor_the_backward_pass) {
  int differed = 0;
  for (int seed = 0; seed < 50; ++seed) {
    const RandomFormula one(seed, 1);
    const RandomFormula other(seed, 2);
    differed += listing(one.graph) != listing(other.graph) ? 1 : 0;
    BOOST_REQUIRE_EQUAL(listing_with_gradient(one), listing_with_gradient(other));
  }
  BOOST_CHECK_GT(differed, 25);
}

BOOST_AUTO_TEST_CASE(a_running_sum_holds_one_term_at_a_time_and_a_bias_precedes_its_product) {
  Graph graph;
  Builder b(graph);
  const ValueId x = graph.add_input({4, 4}, DType::f32);
  const ValueId bias = b.sum(x, 0, 1);
  ValueId total = b.apply(MatMul{}, {x, x});
  total = b.add(total, bias);
  for (int i = 0; i < 3; ++i) {
    total = b.add(b.map(Exp{}, x), total);
  }
  const std::string before = listing(graph);
  canonicalize_order(graph, 0, {total});
  BOOST_CHECK_EQUAL(listing(graph), before);
}

BOOST_AUTO_TEST_CASE(nodes_of_different_layers_keep_their_order) {
  Graph graph;
  const ValueId x = graph.add_input({4}, DType::f32);
  const ValueId first = Builder(graph, "first").map(Exp{}, x);
  const ValueId second = Builder(graph, "second").map(Tanh{}, x);
  const ValueId sum = Builder(graph, "second").add(second, first);
  const std::string before = listing(graph);
  canonicalize_order(graph, 0, {sum});
  BOOST_CHECK_EQUAL(listing(graph), before);
}

BOOST_AUTO_TEST_SUITE_END()
