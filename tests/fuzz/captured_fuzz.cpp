// The reader of .lockstep files, and the import of what it accepts into a model's graphs.

#include <zlib.h>

#include <nlohmann/json.hpp>

#include "fuzz/fuzz.hpp"
#include "import/aten/file.hpp"
#include "lockstep/import/aten/captured.hpp"
#include "lockstep/models/registry.hpp"

namespace {

using namespace lockstep;

// A file around a description, with a valid checksum and with zeros for its small tensors.
std::string file_around(const std::string& text) {
  const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
  nlohmann::json header;
  header["__metadata__"] = {{"lockstep", text}, {"lockstep_crc32", std::to_string(checksum)}};
  int64_t end = 0;
  for (const aten::TensorEntry& tensor : aten::parse_description(text, "the input").tensors) {
    if (const int64_t bytes = element_count(tensor.shape); bytes <= 1 << 16) {
      header[tensor.name] = {
          {"dtype", "U8"}, {"shape", tensor.shape}, {"data_offsets", {end, end + bytes}}};
      end += bytes;
    }
  }
  // The parser stops at a NUL, so any bytes may follow one.
  const std::string json = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const auto length = static_cast<int64_t>(json.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json +
         std::string(end, '\0');
}

}  // namespace

// The first byte says whether the rest is a whole file or only its description.
void lockstep::test::fuzz_captured(std::string_view input) {
  const bool is_whole = (take_choice(input) & 1) != 0;
  const MemoryFile file(is_whole ? std::string(input) : file_around(std::string(input)));
  Recipe recipe = {.model = {.name = file.path()}, .batch = 4, .grain = 1};
  Assets assets;
  captured_architecture().add_assets(recipe.model, assets);
  recipe.model.name = "fuzzed.lockstep";
  resolve(recipe);
  resolve_model(recipe.model);
  data_needs(recipe.model, assets);
  const Model model = make_model(recipe, {}, assets);
  for (const Mode mode :
       {Mode::train, Mode::count_for_training, Mode::write, Mode::evaluate, Mode::predict}) {
    model.graph({1}, mode);
    model.graph({2}, mode);
  }
}
