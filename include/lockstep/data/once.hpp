#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "lockstep/formats/input_file.hpp"

// Each *_once() returns what `work` does, or what it did for a SharedWork. The result must follow
// from the recipe, `what` and the files.

namespace lockstep::data {

bool is_work_shared();

std::string text_once(const std::string& what, const std::vector<std::string>& paths,
                      const std::function<std::string()>& work);
std::shared_ptr<const Storage> file_once(
    const std::string& what, const std::vector<std::string>& paths,
    const std::function<std::shared_ptr<const Storage>()>& work);

// For a result that converts to JSON and back. Its strings may hold any bytes.
template <class Work, class Result = std::invoke_result_t<Work>>
Result value_once(const std::string& what, const std::vector<std::string>& paths,
                  const Work& work) {
  if (!is_work_shared()) {
    return work();
  }
  const auto pack = [&] {
    std::string packed;
    nlohmann::json::to_msgpack(nlohmann::json(work()), packed);
    return packed;
  };
  return nlohmann::json::from_msgpack(text_once(what, paths, pack)).template get<Result>();
}

}  // namespace lockstep::data
