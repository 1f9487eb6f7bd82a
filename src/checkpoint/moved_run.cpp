#include "lockstep/checkpoint/moved_run.hpp"

#include <algorithm>
#include <filesystem>

#include "lockstep/data/dataset.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::vector<std::string*> input_paths(Recipe& recipe) {
  std::vector<std::string*> paths = {&recipe.data.path, &recipe.model.init_from,
                                     &recipe.model.text.tokenizer};
  if (recipe.model.is_file()) {
    paths.push_back(&recipe.model.name);
  }
  return paths;
}

// Cuts "/a.h5:/x,/b.npy+/c.npy" into its absolute paths, and the separators between them.
std::vector<std::string> paths_and_separators(const std::string& text) {
  std::vector<std::string> pieces = {""};
  for (size_t i = 0; i < text.size(); ++i) {
    if ((text[i] == ',' || text[i] == '+') && text[i + 1] == '/') {
      pieces.insert(pieces.end(), {text.substr(i, 1), ""});
    } else {
      pieces.back() += text[i];
    }
  }
  return pieces;
}

bool names_existing_files(const std::string& path) {
  try {
    return std::ranges::all_of(data_paths(path), [](const std::string& file) {
      std::error_code unreadable;
      return fs::exists(file, unreadable);
    });
  } catch (const Error&) {
    return false;  // a pattern that matches nothing
  }
}

// Behind symbolic links, the way from the run folder to an input depends on how each is named. So
// the way between their real places is stored too, under the input's path with this prefix.
const std::string real_way_prefix = "real:";

fs::path real_folder(const fs::path& folder) {
  std::error_code unreadable;
  const fs::path real = fs::weakly_canonical(fs::absolute(folder), unreadable);
  return unreadable ? fs::absolute(folder) : real;
}

// The file's own name stays, because it tells the format.
fs::path real_place(const fs::path& input) {
  return real_folder(input.parent_path()) / input.filename();
}

// Formats 1 and 2 did not record where the run was. If its data is gone, this looks for the longest
// end of the data's path in the run folder, and then in each folder above. Returns the old and the
// new name of the folder that moved; both are empty if none did.
std::pair<fs::path, fs::path> find_moved_folder(const std::string& data, const fs::path& folder) {
  const fs::path old_path = fs::path(paths_and_separators(data)[0]).lexically_normal();
  if (!old_path.is_absolute() || names_existing_files(old_path)) {
    return {};
  }
  for (fs::path above = folder; above.has_relative_path(); above = above.parent_path()) {
    fs::path start;
    for (const fs::path& part : old_path) {
      start /= part;
      const fs::path end = old_path.lexically_relative(start);
      if (end != "." && names_existing_files(above / end)) {
        return {start, above};
      }
    }
  }
  return {};
}

}  // namespace

std::map<std::string, std::string> paths_relative_to(const std::string& folder,
                                                     const RunRecord& record) {
  const fs::path base = fs::absolute(folder).lexically_normal();
  const fs::path real_base = real_folder(folder);
  Recipe recipe = record.recipe;
  std::string validation_data = record.validation_data;
  std::vector<std::string*> texts = input_paths(recipe);
  texts.push_back(&validation_data);
  std::map<std::string, std::string> relative;
  for (const std::string* text : texts) {
    for (const std::string& path : paths_and_separators(*text)) {
      if (path.starts_with('/')) {
        relative[path] = fs::path(path).lexically_normal().lexically_relative(base);
        const std::string real_way = real_place(path).lexically_relative(real_base);
        if (real_way != relative[path]) {
          relative[real_way_prefix + path] = real_way;
        }
      }
    }
  }
  return relative;
}

MovedInputs::MovedInputs(const RunRecord& stored, const std::string& folder) {
  fs::path base = fs::absolute(folder).lexically_normal();
  std::map<std::string, std::string> relative_paths = stored.relative_paths;
  fs::path real_base = real_folder(folder);
  for (const fs::path& start : std::vector{base, real_base}) {
    if (!relative_paths.empty()) {
      break;
    }
    const auto [old_name, new_name] = find_moved_folder(stored.recipe.data.path, start);
    if (!old_name.empty()) {
      relative_paths = paths_relative_to(old_name, stored);
      base = new_name;
      real_base = real_folder(new_name);
    }
  }
  for (const auto& [old_path, way] : relative_paths) {
    if (old_path.starts_with(real_way_prefix)) {
      continue;
    }
    const auto real_way = relative_paths.find(real_way_prefix + old_path);
    fs::path new_path = (base / way).lexically_normal();
    if (!names_existing_files(new_path)) {
      new_path = (real_base / (real_way == relative_paths.end() ? way : real_way->second))
                     .lexically_normal();
    }
    if (new_path != fs::path(old_path).lexically_normal() && new_path != real_place(old_path) &&
        names_existing_files(new_path)) {
      new_places_[old_path] = new_path;
    }
  }
}

std::string MovedInputs::path(const std::string& text, Prefer prefer) const {
  std::string result;
  for (const std::string& piece : paths_and_separators(text)) {
    const bool has_moved = new_places_.contains(piece) &&
                           (prefer == Prefer::new_place || !names_existing_files(piece));
    result += has_moved ? new_places_.at(piece) : piece;
  }
  return result;
}

Recipe MovedInputs::recipe(Recipe recipe, Prefer prefer) const {
  for (std::string* text : input_paths(recipe)) {
    *text = path(*text, prefer);
  }
  return recipe;
}

}  // namespace lockstep
