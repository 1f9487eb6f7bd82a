#include "cli/train_options.hpp"

#include "cli/command_line.hpp"

namespace lockstep {
namespace {

constexpr Bounds step_count = {0, 1e12};

Setting checkpoint_setting(LoopOptions& loop) {
  const std::string name = "checkpoint-every";
  const auto parse = [name, &loop](const std::string& text) {
    const bool is_time = text.find_first_of("smhdSMHD:") != std::string::npos;
    loop.checkpoint_seconds = is_time ? parse_duration(name, text) : 0;
    loop.checkpoint_steps = is_time ? 0 : parse_integer(name, text, step_count);
  };
  return {name, "N|TIME", "save every N steps, or after a time; 0 only at the end", parse,
          [&loop] { return number_text(loop.checkpoint_seconds / 60) + "m"; }};
}

Setting kernels_setting(FastPaths& paths) {
  return {"kernels", "fused|plain|no-PATH,...",
          "a GPU's fast paths, to find a fault: attention, convolutions, epilogues, padding, "
          "norms, classifier and graphs. Unlike the rest, this changes bits",
          [&paths](const std::string& text) { paths = parse_fast_paths(text); },
          [&paths] { return fast_paths_text(paths); }};
}

// As Slurm's --mem, except that GB and its kin are powers of ten.
Setting memory_setting(int64_t& bytes) {
  const auto parse = [&bytes](const std::string& text) {
    const std::string size = lower_case(trimmed(text));
    const size_t unit = size.find_first_of("kmgt");
    const std::string rest = unit == std::string::npos ? "?" : size.substr(unit + 1);
    if (!rest.empty() && rest != "b" && rest != "ib") {
      refuse("--memory takes a size with its unit, as in 80GB or 24GiB, not '{}'", text);
    }
    double value = parse_number("memory", size.substr(0, unit), {0, 1e6, true});
    for (size_t power = 0; power <= std::string_view("kmgt").find(size[unit]); ++power) {
      value *= rest == "b" ? 1000 : 1024;
    }
    bytes = std::max<int64_t>(static_cast<int64_t>(value), 1);
  };
  return {"memory", "SIZE",
          "of each GPU, or else of each rank, as in 80GB or 24GiB (default: what there is; `plan` "
          "assumes "
          "GPUs of 80GB)",
          parse, [] { return std::string(); }};
}

SettingGroup operation_settings(TrainOptions& options) {
  SessionOptions& session = options.session;
  LoopOptions& loop = session.loop;
  return {"Operation (free to change on every restart)",
          {text_setting("out", "DIR", session.folder, "the run folder"),
           text_setting("val-data", "PATH", options.validation_data, "samples to validate on"),
           integer_setting("val-every", loop.validate_every, step_count,
                           "steps between validations (default: at each epoch's end)"),
           integer_setting("log-every", session.log_every, step_count,
                           "steps between log lines (default: metrics.jsonl gets every step, the "
                           "console a line every 10 s)"),
           choice_setting("progress", options.progress, {"auto", "bar", "lines"},
                          "auto draws a bar on a terminal"),
           checkpoint_setting(loop),
           integer_setting("keep", loop.keep, step_count,
                           "newest checkpoints to keep, beside best.h5; 0 keeps all (default: as "
                           "many as before, or 3)"),
           integer_setting(
               "verify-every", loop.verify_every, step_count,
               "steps between comparisons of the ranks' weights, beside those at each save"),
           integer_setting("spot-check-every", loop.spot_check_every, step_count,
                           "steps between comparisons of one grain's gradient on all ranks, beside "
                           "those at a job's first step and at each save; 0 turns them all off"),
           integer_setting("stop-at-step", loop.stop_at_step, step_count, "save there and exit 0"),
           duration_setting("time-limit", options.time_limit,
                            "save and exit 75 before this time is up"),
           flag_setting("accept-changes", session.accept_changes,
                        "resume although the recipe or the data has changed, and record that"),
           json_setting(options.json)}};
}

}  // namespace

std::vector<SettingGroup> train_settings(TrainOptions& options) {
  std::vector<SettingGroup> groups = recipe_settings(options.recipe);
  groups.push_back(training_hardware_settings(options.session.hardware));
  groups.push_back(operation_settings(options));
  groups.push_back({"Validation (a restart keeps these unless it states others)",
                    validation_settings(options.session.loop.validation)});
  groups.push_back(monitor_settings(options.session.loop.monitor));
  return groups;
}

SettingGroup hardware_settings(HardwareOptions& options) {
  constexpr Bounds thread_count = {1, 4096};
  constexpr Bounds count = {1, 1 << 30};
  Layout& layout = options.layout;
  return {
      "Layout (speed and memory only; free to change on every restart)",
      {choice_setting("device", options.device, {"auto", "cpu", "cuda"},
                      "auto takes a GPU if there is one"),
       integer_setting("threads", layout.threads, thread_count,
                       "CPU workers of each rank (default: its share of its cores)"),
       integer_setting("micro-batch", layout.micro_batch, count,
                       "samples that a rank holds at once, in whole grains (default: what fits)"),
       integer_setting("accumulate", layout.accumulate, count, "micro-batches of a rank in a step"),
       integer_setting("update-freq", layout.accumulate, count, "another name for --accumulate"),
       integer_setting("loader-threads", options.loader_threads, thread_count,
                       "threads of each rank that read data (default: by its cores)"),
       choice_setting("transport", options.cuda.transport, {"nccl", "mpi"},
                      "between GPUs; mpi lets several ranks share one"),
       kernels_setting(options.cuda.paths),
       duration_setting("hang-timeout", options.hang_timeout,
                        "end the job when a rank keeps the others waiting this long; 0 never")}};
}

SettingGroup training_hardware_settings(HardwareOptions& options) {
  SettingGroup group = hardware_settings(options);
  group.settings.insert(
      group.settings.end(),
      {choice_setting(
           "shard", options.shard, {"auto", "on", "off", "full"},
           "each rank keeps the optimizer's state for only its part of the weights; full "
           "does that for the integer sums too, and auto only what memory asks for"),
       choice_setting("recompute", options.recompute, {"auto", "on", "off"},
                      "compute activations twice in place of keeping them; auto if memory asks"),
       memory_setting(options.memory_bytes),
       choice_setting("collectives", options.collectives, {"auto", "mpi", "ring"},
                      "what sums gradients where NCCL does not; between hosts, auto times both")});
  return group;
}

}  // namespace lockstep
