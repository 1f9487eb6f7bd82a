// `eval` and `predict`: a trained model on other data.

#include <algorithm>
#include <iterator>

#include "cli/command_line.hpp"
#include "cli/confusion.hpp"
#include "cli/output_file.hpp"
#include "cli/summary.hpp"
#include "cli/text_prediction.hpp"
#include "cli/train_options.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/predictions.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

struct InferenceOptions {
  DataRecipe data;
  HardwareOptions hardware;
  bool raw_weights = false;
  bool json = false;
};

SettingGroup inference_settings(InferenceOptions& options, const Setting& own) {
  SettingGroup group = {"Options", data_settings(options.data)};
  std::erase_if(group.settings,
                [](const Setting& setting) { return !only_locates_data(setting.name); });
  group.settings.insert(group.settings.end(), {own, raw_weights_setting(options.raw_weights),
                                               json_setting(options.json)});
  return group;
}

Session open_session(const Invocation& invocation, const CommandLine& line,
                     const InferenceOptions& options) {
  World& world = invocation.world;
  const HardwareOptions& hardware = options.hardware;
  world.set_hang_timeout(hardware.hang_timeout);
  Checkpoint checkpoint;
  world.on_root([&] {
    if (!line.has("data") && !line.has("prompt")) {
      refuse("name the samples with --data. Example: {}", invocation.command.example);
    }
    checkpoint = open_run_and_warn(line.operands()[0]);
    if (!options.raw_weights) {
      use_average(checkpoint);
    }
  });
  return {world, checkpoint, hardware};
}

// The run's own data options, with the location from the command line, which is bound to `data`.
void locate_data(const Session& session, const CommandLine& line, DataRecipe& data) {
  data = session.record().recipe.data;
  line.apply();
}

void print_inputs(std::FILE* stream, const Session& session, const std::string& data) {
  if (session.context().world.is_root()) {
    print_field(stream, "data", data);
    print_hardware(stream, session.hardware());
  }
}

// A captured model hides its loss. It counts as a classifier if it takes x and a label y, and gives
// one number for each class of its training data.
bool scores_trained_classes(const RunRecord& record, const Shape& output) {
  const Schema& schema = record.schema;
  if (!record.recipe.model.is_captured() || schema.size() != 2 || schema[0].name != samples_field ||
      schema[1].name != targets_field) {
    return false;
  }
  const Field& y = schema[1];
  const double classes = y.classes.empty() ? y.high + 1 : static_cast<double>(y.classes.size());
  return is_integer(y.dtype) && element_count(y.shape) == 1 && classes > 1 &&
         classes == static_cast<double>(element_count(output));
}

bool has_few_classes(const Session& session) {
  if (target_unit(session.record()) == "token") {
    return false;
  }
  const Scoring scoring = session.model().scoring();
  return scoring.has_labels && scoring.columns <= max_confusion_classes;
}

// Returns rank 0's writer, which has yet to commit its file.
std::unique_ptr<PredictionWriter> predict_arrays(Session& session, const Dataset& data,
                                                 const std::string& out) {
  std::unique_ptr<PredictionWriter> writer;
  session.context().world.on_root([&] {
    const Model& model = session.model();
    const Shape shape = model.prediction_shape();
    // A sequence of scores, one row for each position, has no single class.
    const bool has_class = shape.size() == 1 &&
                           (model.classifies() || scores_trained_classes(session.record(), shape));
    PredictionLayout layout = {data.info().samples, shape, has_class};
    if (const Field* labels = find_field(session.record().schema, targets_field)) {
      layout.class_names = labels->classes;
      layout.label_offset = labels->classes.empty() ? labels->label_offset : 0;
    }
    if (!data.file_name(0).empty()) {
      layout.file_name = [&data](int64_t sample) { return data.file_name(sample); };
    }
    // A model with its own loss may have labels, although its output is not a score per class.
    if (model.recipe().model.loss == Loss::output && !has_class) {
      layout.class_names.clear();
    }
    writer = open_prediction_writer(out, layout);
  });
  session.predict(data, [&](const Tensor& outputs) { writer->append(outputs); });
  return writer;
}

}  // namespace

ExitCode run_eval(const Invocation& invocation) {
  World& world = invocation.world;
  InferenceOptions options;
  bool held_out = false;
  const Setting own =
      flag_setting("held-out", held_out, "gpt: only the end of --data that training left out");
  ValidationOptions stated;
  bool confusion = false;
  SettingGroup settings = inference_settings(options, own);
  settings.settings.insert(
      settings.settings.end(),
      {metrics_setting(stated.metrics),
       flag_setting("confusion", confusion,
                    "count each label's predictions (default: for classes, except with --json)")});
  const CommandLine line(invocation, {settings, hardware_settings(options.hardware)});
  Session session = open_session(invocation, line, options);
  std::unique_ptr<Dataset> data;
  Measures measures;
  world.together([&] {
    locate_data(session, line, options.data);
    const ValidationRules rules = {session.record().validation.metrics};
    measures = {updated_rules(rules, stated, metric_names(session.model())).metrics,
                line.has("confusion") ? confusion : !options.json && has_few_classes(session)};
    if (held_out && session.record().recipe.model.text.held_out <= 0) {
      refuse("this run held no part of its data out; leave out --held-out");
    }
    data = session.open_data(options.data, held_out ? DataUse::held_out : DataUse::evaluation);
  });
  print_inputs(options.json ? stderr : stdout, session, data->info().summary);

  const Evaluation evaluation = session.evaluate(*data, measures);
  if (world.is_root() && options.json) {
    Json json = evaluation_json(evaluation);
    if (measures.confusion) {
      json["confusion"] = evaluation.confusion;
    }
    print_json(json);
  } else if (world.is_root()) {
    fmt::print("step {}: {}\n", evaluation.step,
               evaluation_text(evaluation, target_unit(session.record())));
    fmt::print("{}", confusion_text(evaluation.confusion, session.record().schema));
  }
  return ExitCode::finished;
}

ExitCode run_predict(const Invocation& invocation) {
  World& world = invocation.world;
  InferenceOptions options;
  std::string out;
  bool overwrite = false;
  TextPrediction text;
  const Setting own = text_setting(
      "out", "FILE", out, "HDF5 with /output, or CSV for *.csv; for text *.txt, *.jsonl or *.csv");
  SettingGroup settings = inference_settings(options, own);
  settings.settings.push_back(overwrite_setting(overwrite));
  const CommandLine line(invocation,
                         {settings, text.settings(), hardware_settings(options.hardware)});
  Session session = open_session(invocation, line, options);
  const std::string& path = options.data.path;
  std::unique_ptr<Dataset> data;  // stays null for a model that writes text
  world.together([&] {
    locate_data(session, line, options.data);
    const bool writes_text = wants_text(line, session.model(), out);
    const bool prints_text = writes_text && out.empty() && !options.json;
    if (!writes_text) {
      session.model().prediction_shape();  // refuses a model that has none, before it needs labels
      data = session.open_data(options.data, DataUse::prediction);
    } else if (const std::string warning = text.read(line, session.model(), options.data);
               !warning.empty() && world.is_root()) {
      print_warning(warning);
    }
    if (!prints_text && world.is_root()) {
      std::vector<std::string> inputs = data ? data->files() : std::vector<std::string>();
      if (line.has("data") && !data) {
        inputs = data_paths(path);
      }
      std::ranges::copy(inputs_of_run(session.record(), line.operands()[0]),
                        std::back_inserter(inputs));
      check_output(out, OutputKind::predictions, overwrite, inputs);
    }
  });
  const int64_t samples = data ? data->info().samples : text.count();
  print_inputs(options.json || out.empty() ? stderr : stdout, session,
               data ? data->info().summary : counted(samples, "text"));

  std::unique_ptr<PredictionWriter> writer;
  if (data) {
    writer = predict_arrays(session, *data, out);
  } else {
    text.run(session.context(), session.model());
  }
  world.set_hang_timeout(0);  // a large file may take long to reach the disk
  world.on_root([&] {
    if (data) {
      writer->commit();
    } else {
      text.write(out);
    }
    if (!out.empty()) {
      mark_output(out, OutputKind::predictions);
    }
    if (options.json) {
      print_json({{"step", session.record().step}, {"samples", samples}, {"out", out}});
    } else if (!out.empty()) {
      fmt::print("wrote {} to {}\n", counted(samples, "result"), out);
    }
  });
  return ExitCode::finished;
}

}  // namespace lockstep
