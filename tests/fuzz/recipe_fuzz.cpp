// Recipe files, the parser of every kind of option, and the text of --data.

#include "fuzz/fuzz.hpp"
#include "lockstep/config/settings.hpp"
#include "lockstep/formats/ini.hpp"

namespace {

using namespace lockstep;

// One option of each kind that the data options lack.
struct Fields {
  DataRecipe data;
  double lr = 0;
  double seconds = 0;
  std::vector<int64_t> widths;

  std::vector<Setting> settings() {
    std::vector<Setting> all = data_settings(data);
    all.push_back(number_setting("lr", lr, positive, ""));
    all.push_back(duration_setting("time-limit", seconds, ""));
    all.push_back(integer_list_setting("hidden", widths, positive, ""));
    return all;
  }
};

// A stored recipe is parsed again on resume, so what an option prints must read back as itself.
void check_round_trip(const Setting& setting) {
  const std::string printed = setting.print();
  try {
    if (!printed.empty()) {
      setting.parse(parse_ini(ini_line(setting.name, printed), "printed").at(0).value);
    }
  } catch (const Error& error) {
    test::require(false, error.what());
  }
  test::require(setting.print() == printed, "a printed option reads back as itself");
}

}  // namespace

void lockstep::test::fuzz_recipe(std::string_view input) {
  static Fields fields;
  static const std::vector<Setting> settings = fields.settings();
  fields = {};
  for (const IniLine& line : parse_ini(input, "recipe")) {
    for (const Setting& setting : settings) {
      if (setting.name == line.name) {
        setting.parse(line.value);
        check_round_trip(setting);
      }
    }
  }
  // Without a slash, a pattern stays within the working folder.
  if (fields.data.path.find('/') == std::string::npos) {
    with_absolute_paths(fields.data.path);
    data_paths(fields.data.path);
  }
}
