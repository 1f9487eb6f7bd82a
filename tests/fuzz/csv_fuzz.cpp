// CSV and TSV: delimiters, headers, numbers, categories, gaps and class names.

#include "fuzz/fuzz.hpp"

void lockstep::test::fuzz_csv(std::string_view input) {
  if (is_for_hdf5(input)) {
    return;
  }
  const std::vector<std::string> label_columns[] = {{}, {"last"}, {"1"}, {"a", "b"}};
  const uint8_t choice = take_choice(input);
  const MemoryFile file(input);

  DataRequest request;
  request.recipe.path = file.path();
  request.recipe.reading.label_columns = label_columns[choice >> 2 & 3];
  request.recipe.reading.decimal_mark = static_cast<DecimalMark>((choice >> 4 & 3) % 3);
  if ((choice & 64) != 0) {
    request.recipe.reading.ignored_columns = {"2"};
    request.recipe.reading.category_columns = {"1"};
    request.recipe.reading.missing_values = {"-1", "x"};
  }
  if ((choice & 128) != 0) {
    request.input_shape = {5};
    request.classes = 2;
    request.schema = {
        {.name = samples_field, .columns = {{"b", {}, true, 0.5}, {"a", {"1", "x"}, true}}},
        {.name = targets_field, .role = Role::target, .classes = {"cat", "1"}}};
  }
  open_and_read(request, choice);
}
