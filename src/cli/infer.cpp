// `eval` and `predict`: a trained model on other data.

#include "cli/command_line.hpp"
#include "cli/hardware.hpp"
#include "cli/open_run.hpp"
#include "cli/predict_text.hpp"
#include "cli/summary.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/predictions.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/metrics_log.hpp"
#include "lockstep/runtime/training_plan.hpp"
#include "lockstep/train/evaluate.hpp"

namespace lockstep {
namespace {

// A checkpoint's model on this rank's device, and the data to run it on.
class Inference {
 public:
  Inference(const Invocation& invocation, DataUse use) : world_(invocation.world) {
    const CommandLine line(invocation, settings(use));
    world_.set_hang_timeout(options_.hang_timeout);
    std::optional<Checkpoint> checkpoint;
    world_.on_root([&] {
      if (!line.has("data") && !line.has("prompt")) {
        refuse("name the samples with --data. Example: {}", invocation.command.example);
      }
      checkpoint = open_run_and_warn(line.operands()[0]);
      record = checkpoint->record;
    });
    share_record(world_, record);

    // The samples are prepared as in training; only where they lie is new.
    world_.together([&] {
      line.apply();
      model.emplace(make_model(record.recipe, record.shapes, record.assets));
      open_inputs(line, use);
      grains_in_flight_ = ceil_div(options_.layout.micro_batch, record.recipe.grain);
    });
    ModelState state;
    world_.on_root([&] { state = restored_state(*model, {}, *checkpoint); });
    share_state(world_, model->spec(), 0, state);
    hardware_ = take_hardware(world_, options_, record.recipe.precision);
    world_.together([&] { hardware_.device->load(model->spec(), state); });
    if (world_.is_root()) {
      std::FILE* stream = json || (writes_text && out.empty()) ? stderr : stdout;
      print_field(stream, "data",
                  writes_text ? counted(text.count(), "text") : data->info().summary);
      print_hardware(stream, hardware_);
    }
  }

  RankContext context() const {
    return {world_, *hardware_.device, grains_in_flight_, hardware_.loader_threads};
  }

  bool json = false;
  std::string out;
  RunRecord record;
  std::optional<Model> model;
  bool writes_text = false;  // it then has `text` in place of `data`
  TextPrediction text;
  std::unique_ptr<Dataset> data;

 private:
  void open_inputs(const CommandLine& line, DataUse use) {
    const std::string& path = record.recipe.data.path;
    writes_text = use == DataUse::prediction && TextPrediction::is_wanted(line, *model, out);
    const bool prints = writes_text && out.empty() && !json;
    if (use == DataUse::prediction && !prints && world_.is_root()) {
      check_output(out, line.has("data") ? data_paths(path) : std::vector<std::string>());
    }
    if (held_out_ && record.recipe.model.text.held_out <= 0) {
      refuse("this run held no part of its data out; leave out --held-out");
    }
    if (!writes_text) {
      data = open_fitting_data(record.recipe, *model, record.class_names, record.feature_names,
                               held_out_ ? DataUse::held_out : use);
    } else if (const std::string warning = text.read(line, *model, path);
               !warning.empty() && world_.is_root()) {
      print_warning(warning);
    }
  }

  std::vector<SettingGroup> settings(DataUse use) {
    SettingGroup own = {"Options", data_settings(record.recipe.data)};
    std::erase_if(own.settings,
                  [](const Setting& setting) { return !only_locates_data(setting.name); });
    if (use == DataUse::prediction) {
      own.settings.push_back(
          text_setting("out", "FILE", out,
                       "HDF5 with /output, or CSV for *.csv; for text *.txt, *.jsonl or *.csv"));
    } else {
      own.settings.push_back(flag_setting("held-out", held_out_,
                                          "gpt: only the end of --data that training left out"));
    }
    own.settings.push_back(json_setting(json));
    if (use == DataUse::prediction) {
      return {own, text.settings(), hardware_settings(options_)};
    }
    return {own, hardware_settings(options_)};
  }

  World& world_;
  HardwareOptions options_;
  bool held_out_ = false;
  int64_t grains_in_flight_ = 0;
  Hardware hardware_;
};

}  // namespace

ExitCode run_eval(const Invocation& invocation) {
  const Inference inference(invocation, DataUse::evaluation);
  Evaluator evaluator(inference.context(), *inference.model, *inference.data,
                      inference.record.recipe.grain);
  Evaluation evaluation = evaluator.run().value();
  evaluation.step = inference.record.step;
  if (invocation.world.is_root() && inference.json) {
    print_json(evaluation_json(evaluation));
  } else if (invocation.world.is_root()) {
    const RunRecord& record = inference.record;
    fmt::print("step {}: {}\n", evaluation.step,
               evaluation_text(evaluation, target_unit(record.recipe, record.assets)));
  }
  return ExitCode::finished;
}

ExitCode run_predict(const Invocation& invocation) {
  Inference inference(invocation, DataUse::prediction);
  const Model& model = *inference.model;
  const int64_t samples =
      inference.writes_text ? inference.text.count() : inference.data->info().samples;
  std::unique_ptr<PredictionWriter> writer;
  if (inference.writes_text) {
    inference.text.run(inference.context(), model);
  } else {
    invocation.world.on_root([&] {
      // Scores for each position have no one class.
      const Shape shape = model.prediction_shape();
      const bool has_class = model.classifies() && shape.size() == 1;
      PredictionLayout layout = {samples, shape, has_class, inference.record.class_names};
      // A model's own loss may use the labels for an output that is no score for each class.
      if (model.recipe().model.loss == Loss::output && !has_class) {
        layout.class_names.clear();
      }
      writer = open_prediction_writer(inference.out, layout);
    });
    predict(inference.context(), model, *inference.data, inference.record.recipe.grain,
            [&](const Tensor& outputs) { writer->append(outputs); });
  }
  invocation.world.set_hang_timeout(0);  // the disk may take long over a large file
  invocation.world.on_root([&] {
    if (inference.writes_text) {
      inference.text.write(inference.out);
    } else {
      writer->commit();
    }
    if (inference.json) {
      print_json({{"step", inference.record.step}, {"samples", samples}, {"out", inference.out}});
    } else if (!inference.out.empty()) {
      fmt::print("wrote {} to {}\n", counted(samples, "result"), inference.out);
    }
  });
  return ExitCode::finished;
}

}  // namespace lockstep
