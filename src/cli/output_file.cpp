#include "cli/output_file.hpp"

#include <sys/xattr.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "lockstep/checkpoint/moved_run.hpp"
#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/archive.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/input_file.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/report/page.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// An extended attribute, because plain text has no room for a mark.
constexpr const char* mark_attribute = "user.lockstep.output";

const char* writing_command(OutputKind kind) {
  constexpr const char* commands[] = {"predict", "export", "pack", "compare"};
  return commands[static_cast<int>(kind)];
}

std::string mark_for(const std::string& path, OutputKind kind) {
  return fmt::format("{} {} {}", writing_command(kind), fs::file_size(path),
                     fs::last_write_time(path).time_since_epoch().count());
}

bool looks_like_predictions(const std::string& path) {
  const std::string start = InputFile(path).text(0, 32);
  if (start.starts_with("row,")) {
    return start.starts_with("row,output_0") || start.starts_with("row,class,logit_") ||
           start.starts_with("row,class,\"logit_");
  }
  const hdf5::Lock lock;
  const hdf5::Handle file = hdf5::open_file(path);
  std::vector<std::string> names = hdf5::dataset_paths(file);
  for (const char* optional : {"class", "class_names", "file"}) {
    std::erase(names, optional);
  }
  return names == std::vector<std::string>{"output"} && hdf5::attribute_names(file).empty();
}

bool looks_like(const std::string& path, OutputKind kind) {
  try {
    if (kind == OutputKind::predictions) {
      return looks_like_predictions(path);
    }
    if (kind == OutputKind::page) {
      return InputFile(path).text(0, std::ssize(page_start)) == page_start;
    }
    if (kind == OutputKind::weights) {
      return read_safetensors_metadata(path).contains("state_hash");
    }
    const hdf5::Lock lock;
    return std::ranges::count(hdf5::attribute_names(hdf5::open_file(path)), "lockstep_packed") > 0;
  } catch (const Error&) {
    return false;  // a file of another format
  }
}

// Many editors write a new file, which has no mark. So the content decides only on a file system
// that cannot hold one.
bool is_earlier_output(const std::string& path, OutputKind kind) {
  char mark[64] = {};
  if (getxattr(path.c_str(), mark_attribute, mark, sizeof mark - 1) < 0) {
    return errno == ENOTSUP && looks_like(path, kind);
  }
  return mark == mark_for(path, kind);
}

void add_inputs(const Recipe& recipe, const std::string& validation_data,
                std::vector<std::string>& inputs) {
  const ModelRecipe& model = recipe.model;
  inputs.insert(inputs.end(), {model.text.tokenizer, model.is_file() ? model.name : ""});
  if (!model.init_from.empty()) {
    inputs.insert(inputs.end(), {model.init_from, model.init_from + "/model.safetensors"});
  }
  for (const std::string& data : {recipe.data.path, validation_data}) {
    try {
      std::ranges::copy(data_paths(data), std::back_inserter(inputs));
    } catch (const Error&) {
      continue;  // there is none, or it is gone
    }
  }
}

fs::path folder_of_run(const fs::path& path) {
  if (fs::is_directory(path)) {
    return path;
  }
  const fs::path file = fs::is_symlink(path) ? fs::canonical(path) : fs::absolute(path);
  const fs::path above = file.lexically_normal().parent_path();
  return above.filename() == "checkpoints" ? above.parent_path() : above;
}

bool belongs_to_a_run(const fs::path& file) {
  const fs::path above = file.parent_path();
  return std::ranges::any_of(std::vector{above, above.parent_path()}, [&](const fs::path& folder) {
    const RunFolder run(folder);
    std::error_code ignored;
    return fs::exists(run.recipe_path(), ignored) && fs::exists(folder / "checkpoints", ignored) &&
           run.reserves(file);
  });
}

}  // namespace

Setting overwrite_setting(bool& overwrite) {
  return flag_setting("overwrite", overwrite,
                      "replace --out even if this command did not write it");
}

std::vector<std::string> inputs_of_run(const RunRecord& run, const std::string& path) {
  const MovedInputs moved(run, folder_of_run(path));
  constexpr auto new_place = MovedInputs::Prefer::new_place;
  std::vector<std::string> inputs;
  add_inputs(run.recipe, run.validation_data, inputs);
  add_inputs(moved.recipe(run.recipe, new_place), moved.path(run.validation_data, new_place),
             inputs);
  return inputs;
}

void check_output(const std::string& out, OutputKind kind, bool overwrite,
                  const std::vector<std::string>& inputs) {
  const char* option = kind == OutputKind::page ? "--html" : "--out";
  std::error_code ignored;
  if (out.empty()) {
    refuse("name the file to write with {}", option);
  }
  if (fs::is_directory(out, ignored)) {
    refuse("{} {} is a folder; name a file", option, out);
  }
  const fs::path folder = fs::absolute(out).parent_path();
  if (!fs::is_directory(folder, ignored)) {
    refuse("{} {} is in a folder that does not exist; create {}", option, out, folder.string());
  }
  if (is_archive(out)) {
    refuse("{} {} would overwrite a checkpoint; name another file", option, out);
  }
  if (belongs_to_a_run(fs::canonical(folder) / fs::path(out).filename())) {
    refuse("{} {} would overwrite a run's own records; name another file", option, out);
  }
  const bool is_file = fs::is_regular_file(out, ignored);
  for (const std::string& input : inputs) {
    if (is_file && fs::equivalent(out, input, ignored)) {
      refuse("{} {} would overwrite an input of this command or its run; name another file", option,
             out);
    }
  }
  if (overwrite) {
    return;
  }
  if (is_file && fs::file_size(out) > 0 && !is_earlier_output(out, kind)) {
    refuse(
        "{} {} exists, and is not as `{}` left it; name another file, or add --overwrite to "
        "replace it",
        option, out, writing_command(kind));
  }
  // A large ONNX model keeps its weights in that file.
  if (!is_file && lower_case(out).ends_with(".onnx") && fs::exists(out + ".data", ignored)) {
    refuse("--out {0} may overwrite {0}.data; name another file, or add --overwrite", out);
  }
}

void mark_output(const std::string& out, OutputKind kind) {
  const std::string mark = mark_for(out, kind);
  setxattr(out.c_str(), mark_attribute, mark.data(), mark.size(), 0);
}

}  // namespace lockstep
