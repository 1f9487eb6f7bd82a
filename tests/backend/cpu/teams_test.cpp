#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <numeric>

#include "backend/cpu/workers.hpp"
#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using cpu::Team;

namespace {

// The bytes of the outputs and of the gradient.
std::vector<std::vector<std::byte>> result_bytes(Device& device, const OpCase& op_case) {
  device.load(op_case.spec, op_case.state);
  const auto program = device.compile(op_case.graph);
  std::vector<Tensor> outputs;
  const GrainJob job = {program.get(), &op_case.grain, &outputs};
  device.begin(op_case.constants);
  device.run({&job, 1});
  device.finish();
  std::vector<float> gradient;
  device.store_gradient(gradient);
  const auto gradient_bytes = std::as_bytes(std::span(gradient));
  std::vector<std::vector<std::byte>> bytes = {{gradient_bytes.begin(), gradient_bytes.end()}};
  for (const Tensor& output : outputs) {
    bytes.emplace_back(output.bytes.begin(), output.bytes.end());
  }
  return bytes;
}

struct TeamsOfSeveralSizes {
  World world;
  std::unique_ptr<Device> alone = make_cpu_device(world, 1);
  std::unique_ptr<Device> teams[2] = {make_cpu_device(world, 2, 1), make_cpu_device(world, 7, 1)};

  void check_one_result(const OpCase& op_case) {
    const auto expected = result_bytes(*alone, op_case);
    for (const std::unique_ptr<Device>& team : teams) {
      BOOST_CHECK_MESSAGE(result_bytes(*team, op_case) == expected,
                          op_case.name + " differs on " + team->info().description);
    }
  }
};

// Core i lies on node i % nodes, as on many two-socket machines.
cpu::Placement on_nodes(const std::string& root, int nodes, int cores, int workers) {
  std::vector<int> all(cores);
  std::iota(all.begin(), all.end(), 0);
  for (const int core : all) {
    std::filesystem::create_directories(
        fmt::format("{}/sys/devices/system/node/node{}/cpu{}", root, core % nodes, core));
  }
  return {workers, all, root};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(cpu_teams_of_threads)

BOOST_FIXTURE_TEST_CASE(every_op_has_the_bits_of_one_thread, TeamsOfSeveralSizes) {
  for (const OpCase& op_case : op_cases()) {
    check_one_result(op_case);
  }
}

BOOST_FIXTURE_TEST_CASE(random_convolutions_and_pools_have_them_too, TeamsOfSeveralSizes) {
  RandomSequence random(17);
  for (int trial = 0; trial < 24; ++trial) {
    const auto slide = [&] {
      const int64_t size = 1 + random.below(3);
      return trial % 3 == 0
                 ? WindowDim{3, 1, 1}
                 : WindowDim{size, 1 + random.below(3), random.below(size), 1 + random.below(2)};
    };
    OpCaseBuilder builder("random convolution " + std::to_string(trial));
    const int64_t channels = 2 + random.below(36);
    const bool is_depthwise = trial % 4 == 0;
    const Conv conv = {{slide(), slide()}, is_depthwise ? channels : 1};
    const Shape x = {1 + random.below(3), channels, 9 + random.below(20), 9 + random.below(12)};
    const int64_t filters = is_depthwise ? channels : 1 + random.below(80);
    const Shape weights = {filters, channels / conv.groups, conv.window.rows.size,
                           conv.window.columns.size};
    const ValueId maps = builder.input(x);
    ValueId y = builder.apply(conv, {maps, builder.parameter(weights)});
    y = builder.checked(MaxPool{{{3, 2, 1}, {2, 1, 1}}}, {y});
    check_one_result(builder.finish(y));
  }
}

BOOST_FIXTURE_TEST_CASE(long_sums_are_right_and_have_them_too, TeamsOfSeveralSizes) {
  for (const Shape& shape : {Shape{2, 70001, 1}, Shape{2, 4100, 19}, Shape{1, 300, 1100}}) {
    OpCaseBuilder builder("sum of " + shape_text(shape));
    const OpCase op_case = builder.finish(builder.checked(Sum{1, 2}, {builder.input(shape)}));
    BOOST_CHECK_EQUAL(check_op(*alone, op_case), "");
    check_one_result(op_case);
  }
}

BOOST_FIXTURE_TEST_CASE(copies_of_many_tiny_blocks_are_right, TeamsOfSeveralSizes) {
  for (const View& view :
       {View{{700, 3, 5}, {5, 3500, 1}}, View{{2, 350, 3, 5}, {1, 2, 700, 2100}}}) {
    OpCaseBuilder builder("view of " + shape_text(view.shape));
    const OpCase op_case = builder.finish(builder.checked(view, {builder.input({3, 700, 5})}));
    BOOST_CHECK_EQUAL(check_op(*alone, op_case), "");
    check_one_result(op_case);
  }
}

BOOST_FIXTURE_TEST_CASE(products_whose_factors_end_in_padding_are_right, TeamsOfSeveralSizes) {
  constexpr int64_t rows = 40;
  // The first row that is padding, in x and in the result's gradient.
  for (const auto& [in_x, in_dy] : {std::pair{7, 7}, {0, 0}, {5, 30}, {39, 12}}) {
    for (const float filler : {0.0F, 0.5F}) {
      OpCaseBuilder builder(fmt::format("padded with {} from {} and {}", filler, in_x, in_dy));
      const ValueId x = builder.input({rows, 9});
      OpCase op_case = builder.finish(builder.apply(MatMul{}, {x, builder.parameter({9, 20})}));
      BOOST_REQUIRE_EQUAL(op_case.grain.inputs.size(), 2);
      std::ranges::fill(op_case.grain.inputs[0].as<float>().subspan(9L * in_x), filler);
      std::ranges::fill(op_case.grain.inputs[1].as<float>().subspan(20L * in_dy), filler);
      BOOST_CHECK_EQUAL(check_op(*alone, op_case), "");
      check_one_result(op_case);
    }
  }
}

BOOST_AUTO_TEST_CASE(grains_get_threads_of_their_own_before_they_share) {
  BOOST_CHECK_EQUAL(cpu_teams(128, 8), 8);
  BOOST_CHECK_EQUAL(cpu_teams(128, 1), 1);
  BOOST_CHECK_EQUAL(cpu_teams(4, 32), 4);
  BOOST_CHECK_EQUAL(cpu_teams(6, 8), 4);
}

BOOST_AUTO_TEST_CASE(a_team_stays_on_one_node) {
  const test::Scratch root;
  const cpu::Placement placement = on_nodes(root.path(""), 2, 8, 8);
  BOOST_CHECK((placement.teams(3) == std::vector<Team>{{0, 2}, {2, 2}, {4, 4}}));
  BOOST_CHECK((placement.teams(1) == std::vector<Team>{{0, 8}}));
  BOOST_CHECK((placement.cores_of(3) == std::vector{0, 2, 4, 6}));
  BOOST_CHECK((placement.cores_of(4) == std::vector{1, 3, 5, 7}));
  BOOST_CHECK_EQUAL(placement.first_worker_on_node_of(3), 0);
  BOOST_CHECK_EQUAL(placement.first_worker_on_node_of(7), 4);
  BOOST_CHECK(on_nodes(root.path(""), 2, 8, 2).cores_of(0).empty());
}

BOOST_AUTO_TEST_CASE(teams_hold_every_worker_once) {
  RandomSequence random(3);
  for (int trial = 0; trial < 20; ++trial) {
    const test::Scratch root;
    const int nodes = 1 + static_cast<int>(random.below(4));
    const int cores = nodes + static_cast<int>(random.below(12));
    const int workers = cores + static_cast<int>(random.below(3));
    const cpu::Placement placement = on_nodes(root.path(""), nodes, cores, workers);
    for (int count = 1; count <= workers; ++count) {
      const std::vector<Team> teams = placement.teams(count);
      BOOST_REQUIRE_EQUAL(teams.size(), count);
      int next = 0;
      for (const Team& team : teams) {
        BOOST_REQUIRE(team.leader == next && team.size > 0);
        next += team.size;
        BOOST_CHECK(count < nodes ||
                    placement.cores_of(team.leader) == placement.cores_of(next - 1));
      }
      BOOST_CHECK_EQUAL(next, workers);
    }
  }
}

BOOST_AUTO_TEST_CASE(leaders_share_their_items_with_their_own_teams_alone) {
  cpu::Workers workers(5);
  const std::vector<Team> teams = workers.placement().teams(2);
  std::atomic<int> own = 0;
  for (int round = 0; round < 200; ++round) {
    workers.lead(teams, 3, [&](int64_t /*item*/, int leader) {
      const Team team = *std::ranges::find(teams, leader, &Team::leader);
      workers.share(team, 4, [&](int64_t /*item*/, int worker) {
        own += worker >= leader && worker < leader + team.size ? 1 : 0;
      });
    });
  }
  BOOST_CHECK_EQUAL(own, 200 * 3 * 4);
}

BOOST_AUTO_TEST_SUITE_END()
