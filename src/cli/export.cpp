#include <algorithm>
#include <set>

#include "cli/command_line.hpp"
#include "cli/output_file.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/import/aten/captured.hpp"
#include "lockstep/import/onnx/onnx.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

// Adds what a strict load_state_dict expects: constant buffers, and both names of tied tensors.
void complete_state_dict(const Model& model, const std::vector<NamedTensor>& buffers,
                         std::vector<TensorView>& tensors) {
  const auto find = [&](const std::string& name) {
    return std::ranges::find(tensors, name, &TensorView::name);
  };
  for (const NamedTensor& buffer : buffers) {
    if (find(buffer.name) == tensors.end()) {
      tensors.push_back(buffer.view());
    }
  }
  for (const auto& [alias, name] : model.traits().aliases) {
    if (const auto tied = find(name); tied != tensors.end()) {
      tensors.push_back({alias, tied->dtype, tied->shape, tied->bytes});
    }
  }
}

// Keeps the parameters, and the buffers that a step changes.
void keep_trained(const RunRecord& record, const Model& model, std::vector<TensorView>& tensors) {
  for (const Departure& departure : record.departures) {
    if (departure.text.starts_with(accepted_change + "freeze")) {
      refuse(
          "--freeze changed at step {}, so weights that are frozen now may have been trained; "
          "leave "
          "out --trained-only",
          departure.step);
    }
  }
  const ModelSpec& spec = model.spec();
  std::set<std::string> unchanged;
  for (const TensorSpec& buffer : spec.buffers) {
    const bool is_statistic = std::ranges::any_of(spec.moments, [&](const RunningMoments& layer) {
      return layer.mean_offset == buffer.offset || layer.variance_offset == buffer.offset;
    });
    // A new head, or a tensor that the data initialised, is in no other file.
    const bool is_new =
        std::ranges::count(model.traits().calibrated, buffer.name) > 0 ||
        (record.recipe.model.replace_head && buffer.name.starts_with(model.traits().head));
    if (!is_statistic && !is_new && std::ranges::count(model.traits().written, buffer.name) == 0) {
      unchanged.insert(buffer.name);
    }
  }
  std::erase_if(tensors, [&](const TensorView& tensor) { return unchanged.contains(tensor.name); });
}

}  // namespace

ExitCode run_export(const Invocation& invocation) {
  std::string out;
  bool overwrite = false;
  bool raw_weights = false;
  bool trained_only = false;
  bool json = false;
  const CommandLine line(
      invocation,
      {{"Options",
        {text_setting("out", "FILE", out,
                      "a safetensors file, or FILE.onnx for a model that came from one"),
         raw_weights_setting(raw_weights),
         flag_setting("trained-only", trained_only,
                      "leave out what training left as it was, such as frozen weights"),
         overwrite_setting(overwrite), json_setting(json)}}});
  Checkpoint checkpoint = open_run_and_warn(line.operands()[0]);
  if (!raw_weights) {
    use_average(checkpoint);
  }
  const RunRecord& record = checkpoint.record;
  const ModelRecipe& model = record.recipe.model;
  const bool writes_onnx = lower_case(out).ends_with(".onnx");
  check_output(out, OutputKind::weights, overwrite, inputs_of_run(record, line.operands()[0]));
  for (const std::string ending : {".onnx", ".h5", ".pt", ".pth"}) {
    if (lower_case(out).ends_with(ending) && !(writes_onnx && model.is_onnx())) {
      refuse("export writes safetensors, not {}{}; give --out a name that ends in .safetensors",
             ending, writes_onnx ? ", unless the model came from an ONNX file" : "");
    }
  }

  if (trained_only && writes_onnx) {
    refuse("an ONNX file needs all its weights; with --trained-only, write a .safetensors file");
  }

  std::vector<NamedTensor> weights;
  for (const LazyTensor& tensor : model_tensors(checkpoint)) {
    weights.push_back({tensor.name, tensor.load()});
  }
  std::vector<TensorView> tensors = views_of(weights);
  const int64_t step = record.step;
  std::vector<std::string> signature;
  if (writes_onnx) {
    signature = write_onnx(out, record.recipe, record.schema, record.assets, tensors);
  } else {
    const Model built = make_model(record.recipe, record.shapes, record.assets);
    std::vector<NamedTensor> buffers;
    if (trained_only) {
      keep_trained(record, built, tensors);
    } else if (model.is_file()) {
      buffers = (model.is_onnx() ? onnx_buffers : captured_buffers)(record.assets);
    }
    complete_state_dict(built, buffers, tensors);
    WeightNotes metadata = weight_notes(record);
    metadata["format"] = "pt";
    metadata["step"] = std::to_string(step);
    metadata["state_hash"] = checkpoint.state_hash;
    write_safetensors(out, tensors, metadata);
  }
  mark_output(out, OutputKind::weights);
  if (json) {
    print_json({{"step", step}, {"tensors", std::ssize(tensors)}, {"out", out}});
  } else {
    fmt::print("wrote {} of step {} to {}\n", counted(std::ssize(tensors), "tensor"), step, out);
    for (const std::string& part : signature) {
      fmt::print("  {}\n", part);
    }
  }
  return ExitCode::finished;
}

}  // namespace lockstep
