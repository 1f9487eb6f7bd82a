#include "data/readers/readers.hpp"

#include <glob.h>

#include <algorithm>
#include <filesystem>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace data {
namespace {

// Sorted independently of the locale, with "part2" before "part10".
std::vector<std::string> matching_paths(const std::string& pattern) {
  std::error_code unreadable;
  if (std::filesystem::exists(pattern, unreadable)) {
    return {pattern};
  }
  glob_t found = {};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::ranges::sort(paths, [](const std::string& a, const std::string& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return paths;
}

bool matches(const std::string& pattern) {
  return !matching_paths(pattern).empty();
}

Location parse_location(const std::string& item) {
  if (matches(item)) {
    return {item};
  }
  for (size_t at = item.find_first_of(":+"); at != std::string::npos;
       at = item.find_first_of(":+", at + 1)) {
    const std::string path = item.substr(0, at);
    const std::string rest = item.substr(at + 1);
    if (matches(path) && !path.ends_with('/')) {
      return item[at] == ':' ? Location{path, rest} : Location{path, "", rest};
    }
  }
  return {item};
}

}  // namespace

std::vector<Location> locate(const std::string& text) {
  std::vector<Location> found;
  for (const std::string& item : matches(text) ? std::vector{text} : split(text, ',')) {
    if (item.empty()) {
      continue;
    }
    const Location stated = parse_location(item);
    std::vector<std::string> paths = matching_paths(stated.path);
    if (paths.empty() && stated.path.find_first_of("*?[") != std::string::npos) {
      refuse("no file matches {}", stated.path);
    }
    // A missing file stays in the list, so that opening it reports the system's reason.
    paths.resize(std::max<size_t>(paths.size(), 1), stated.path);
    for (const std::string& path : paths) {
      found.push_back({path, stated.array, stated.targets_path});
    }
  }
  if (found.empty()) {
    refuse("no data is named; give --data PATH, or --data synthetic");
  }
  return found;
}

}  // namespace data

std::vector<std::string> data_paths(const std::string& text) {
  std::vector<std::string> paths;
  for (const data::Location& location : data::locate(text)) {
    paths.push_back(location.path);
    if (!location.targets_path.empty()) {
      paths.push_back(location.targets_path);
    }
  }
  return paths;
}

std::string with_absolute_paths(const std::string& text, const std::string& base) {
  if (names_synthetic_data(text)) {
    return text;
  }
  const std::filesystem::path here = std::filesystem::current_path();
  const std::filesystem::path there = here / base;
  std::error_code unreadable;
  for (const std::filesystem::path& whole : {here / text, there / text}) {
    if (!text.empty() && std::filesystem::exists(whole, unreadable)) {
      return whole;
    }
  }
  // These characters in a folder's name would be parsed as part of the list or pattern.
  if (there.string().find_first_of(",*?[") != std::string::npos) {
    return text;
  }
  std::vector<std::string> items;
  for (const std::string& item : split(text, ',')) {
    const bool is_here = base.empty() || data::matches(data::parse_location(item).path) ||
                         !data::matches(data::parse_location(there / item).path);
    const std::filesystem::path& folder = is_here ? here : there;
    const auto [path, array, targets_path] = data::parse_location(folder / item);
    if (!array.empty()) {
      items.push_back(fmt::format("{}:{}", path, array));
    } else if (!targets_path.empty()) {
      items.push_back(fmt::format("{}+{}", path, (folder / targets_path).string()));
    } else if (!item.empty()) {
      items.push_back(path);
    }
  }
  return join(items, ",");
}

}  // namespace lockstep
