#include "lockstep/session/selftest.hpp"

#include "cli/command_line.hpp"
#include "cli/summary.hpp"
#include "cli/train_options.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {

ExitCode run_selftest(const Invocation& invocation) {
  World& world = invocation.world;
  HardwareOptions options;
  bool json = false;
  const CommandLine line(invocation,
                         {{"Options", {json_setting(json)}}, hardware_settings(options)});
  world.set_hang_timeout(options.hang_timeout);
  std::FILE* stream = json ? stderr : stdout;

  HardwareOptions with_transport = options;
  with_transport.cuda.transport_when_alone = true;
  const Hardware hardware = open_hardware(world, with_transport, Precision::fp32);
  const Device& device = *hardware.device;
  if (world.is_root()) {
    print_hardware(stream, hardware);
    print_field(stream, "machine", machine_fingerprint(device));
  }
  bool passed = true;
  Json checks;
  selftest(world, hardware, options, [&](const MachineCheck& check) {
    const bool is_ok = check.faults.empty();
    passed = passed && is_ok;
    checks[check.name] = {{"passed", is_ok}, {"faults", check.faults}};
    if (world.is_root()) {
      print_field(stream, check.name,
                  is_ok ? "ok: " + check.claim : "FAILED\n  " + join(check.faults, "\n  "));
      std::fflush(stream);
    }
  });
  if (world.is_root() && json) {
    print_json({{"passed", passed}, {"device", device.info().kind}, {"checks", checks}});
  }
  return passed ? ExitCode::finished : ExitCode::failure;
}

}  // namespace lockstep
