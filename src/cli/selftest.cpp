#include "lockstep/session/selftest.hpp"

#include <algorithm>

#include "cli/command_line.hpp"
#include "cli/grain_report.hpp"
#include "cli/summary.hpp"
#include "cli/train_options.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

Setting only_setting(std::vector<std::string>& only) {
  const auto parse = [&only](const std::string& text) {
    const std::vector<std::string> names = {"ops", "half", "golden", "collectives", "promise"};
    only.clear();
    for (const std::string& word : split(text, ',')) {
      only.push_back(names[parse_choice("only", word, names)]);
    }
  };
  return {"only", "CHECK,...",
          "without a recipe: some of ops, half, golden, collectives and promise", parse,
          [&only] { return join(only, ","); }};
}

bool test_machine(World& world, const TrainOptions& options, const SelftestOptions& selection) {
  std::FILE* stream = options.json ? stderr : stdout;
  HardwareOptions without_nccl = options.session.hardware;
  without_nccl.cuda.transport = Transport::mpi;
  const Hardware hardware = open_hardware(world, without_nccl, Precision::fp32);
  if (world.is_root()) {
    print_hardware(stream, hardware);
    print_field(stream, "machine", machine_fingerprint(*hardware.device));
  }
  bool passed = true;
  Json checks;
  selftest(world, options.session.hardware, selection, [&](const MachineCheck& check) {
    const bool is_ok = check.faults.empty();
    passed = passed && is_ok;
    checks[check.name] = {{"passed", is_ok}, {"faults", check.faults}};
    if (!check.hashes.empty()) {
      checks[check.name]["hashes"] = check.hashes;
    }
    if (world.is_root()) {
      print_field(stream, check.name,
                  is_ok ? "ok: " + check.claim : "FAILED\n  " + join(check.faults, "\n  "));
      std::fflush(stream);
    }
  });
  if (world.is_root() && options.json) {
    print_json({{"passed", passed}, {"device", hardware.device->info().kind}, {"checks", checks}});
  }
  return passed;
}

// Each rank checks its own device. The report is that of the first rank that fails, or of rank 0.
bool test_recipe(World& world, const TrainOptions& options, const SelftestOptions& selection) {
  const std::unique_ptr<World> alone = world.alone();
  alone->set_hang_timeout(options.session.hardware.hang_timeout);
  std::FILE* stream = options.json ? stderr : stdout;
  std::string own;
  world.together([&] {
    selection.announce("setting up");
    Session session(*alone, options.recipe,
                    {.hardware = options.session.hardware, .loop = {.monitor = {.every = 0}}});
    const std::string machine = machine_fingerprint(*session.hardware().device);
    if (world.is_root()) {
      print_start(stream, session);
      print_field(stream, "machine", machine);
      std::fflush(stream);
    }
    Json report = grain_report_json(check_first_grain(session, selection));
    report["rank"] = world.rank();
    report["device"] = session.hardware().device->info().kind;
    report["machine"] = machine;
    report["recipe"] = recipe_text(session.plan().recipe);
    own = json_line(report);
  });
  const std::vector<std::string> reports = world.gather(own);
  const auto failed = std::ranges::find_if(
      reports, [](const std::string& text) { return Json::parse(text)["passed"] == false; });
  const Json report = Json::parse(failed == reports.end() ? reports[0] : *failed);
  if (world.is_root()) {
    print_grain_report(stream, report);
    if (options.json) {
      print_json(report);
    }
  }
  return failed == reports.end();
}

bool names_a_recipe(const CommandLine& line) {
  Recipe unused;
  for (const SettingGroup& group : recipe_settings(unused)) {
    if (std::ranges::any_of(group.settings,
                            [&](auto& setting) { return line.has(setting.name); })) {
      return true;
    }
  }
  return !line.operands().empty();
}

}  // namespace

ExitCode run_selftest(const Invocation& invocation) {
  World& world = invocation.world;
  TrainOptions options;
  options.recipe.data.path = "synthetic";
  SelftestOptions selection;
  bool traces = false;
  std::vector<SettingGroup> groups = train_settings(options);
  groups.insert(groups.begin(),
                {"Selftest",
                 {only_setting(selection.only),
                  flag_setting("trace", traces, "name each case or op before it runs")}});
  const CommandLine line(invocation, groups);
  world.set_hang_timeout(options.session.hardware.hang_timeout);
  if (traces) {
    selection.announce = [](const std::string& what) { fmt::print(stderr, "trace: {}\n", what); };
  }
  const bool has_recipe = names_a_recipe(line);
  if (has_recipe && !selection.only.empty()) {
    throw SharedError(ExitCode::bad_input,
                      "--only chooses among the machine's checks; leave it out, or the recipe");
  }
  const bool passed = (has_recipe ? test_recipe : test_machine)(world, options, selection);
  return passed ? ExitCode::finished : ExitCode::failure;
}

}  // namespace lockstep
