#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/data/dataset.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

namespace lockstep::test {

// From options as a recipe has them: {{"data", "a.csv"}, {"shuffle", "false"}}.
inline DataRequest request_for(const std::vector<std::pair<std::string, std::string>>& options,
                               DataUse use = DataUse::training) {
  DataRequest request = {.use = use};
  const std::vector<Setting> settings = data_settings(request.recipe);
  for (const auto& option : options) {
    const auto is_named = [&](const Setting& setting) { return setting.name == option.first; };
    settings.at(std::find_if(settings.begin(), settings.end(), is_named) - settings.begin())
        .parse(option.second);
  }
  return request;
}

inline Grain read_all(const Dataset& dataset, int64_t step = 0, int64_t epoch = 0) {
  return dataset.read({.step = step, .epoch = epoch, .samples = dataset.info().samples});
}

template <class Value>
std::vector<Value> values_of(const Tensor& tensor) {
  return {tensor.as<Value>().begin(), tensor.as<Value>().end()};
}

inline std::string idx_bytes(const Shape& shape, const std::string& values) {
  std::string bytes = {0, 0, 8, static_cast<char>(shape.size())};
  for (const int64_t extent : shape) {
    for (int shift = 24; shift >= 0; shift -= 8) {
      bytes += static_cast<char>(extent >> shift);
    }
  }
  return bytes + values;
}

inline std::string npy_bytes(const std::string& type, const std::string& shape,
                             const std::string& values) {
  const std::string header =
      "{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + ", }\n";
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header +
         values;
}

// An array of shape {1, values}.
template <class Value>
std::string npy_row(const std::string& type, const std::vector<Value>& values) {
  return npy_bytes("'" + type + "'", fmt::format("(1, {})", values.size()),
                   {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)});
}

// A fixture that opens bytes as a data file.
struct Files {
  using OptionList = std::vector<std::pair<std::string, std::string>>;

  DataRequest request(const std::string& bytes, OptionList options = {},
                      DataUse use = DataUse::training) const {
    options.emplace_back("data", write_file(scratch.path("t"), bytes));
    options.emplace_back("shuffle", "false");
    return request_for(options, use);
  }

  std::string error(const std::string& bytes, const OptionList& options = {}) const {
    return error_of([&] { open_dataset(request(bytes, options)); });
  }

  std::vector<float> inputs(const std::string& bytes, const OptionList& options = {}) const {
    return values_of<float>(read_all(*open_dataset(request(bytes, options))).inputs[0]);
  }

  Scratch scratch;
};

}  // namespace lockstep::test
