#include "lockstep/checkpoint/checkpoint.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/migrate.hpp"
#include "lockstep/checkpoint/frozen_file.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/version.hpp"

namespace lockstep {
namespace {

const std::string asset_prefix = "assets/";
const std::string metric_prefix = "history/val.";

template <class Row>
LazyTensor table_of(const std::string& name, const std::vector<Row>& rows) {
  const int64_t columns = sizeof(Row) / byte_size(DType::f64);
  return lazy({name, DType::f64, {std::ssize(rows), columns}, std::as_bytes(std::span(rows))});
}

template <class Row>
std::vector<Row> rows_of(const Tensor& table) {
  return {table.as<Row>().begin(), table.as<Row>().end()};
}

template <class Value>
const Value& field(const std::map<std::string, Value>& fields, const std::string& name,
                   const std::string& path) {
  const auto found = fields.find(name);
  if (found == fields.end()) {
    refuse("{} is no lockstep checkpoint: it has no '{}'", path, name);
  }
  return found->second;
}

}  // namespace

// An accepted change gets the full patience again.
bool RunRecord::stops_early() const {
  int64_t since = improved_step;
  for (const Departure& departure : departures) {
    since = departure.text.starts_with(accepted_change) ? std::max(since, departure.step) : since;
  }
  return validation.patience > 0 && best_step >= 0 && improved_step >= 0 &&
         validated_step == step && step < total_steps &&
         step - since >= validation.patience * validation.every;
}

std::string state_hash(int64_t step, std::vector<LazyTensor> tensors) {
  std::ranges::sort(tensors, {}, &LazyTensor::name);
  Hasher hasher;
  hasher.add_number(step);
  for (const LazyTensor& tensor : tensors) {
    hasher.add_text(tensor.name);
    hasher.add_text(shape_text(tensor.shape));
    tensor.for_each_piece([&](std::span<const std::byte> piece) { hasher.add_bytes(piece); });
  }
  return hasher.hex();
}

std::vector<LazyTensor> asset_tensors(const Assets& assets) {
  std::vector<LazyTensor> tensors;
  for (const auto& [name, bytes] : assets) {
    tensors.push_back(lazy(
        {asset_prefix + name, DType::u8, {std::ssize(bytes)}, std::as_bytes(std::span(bytes))}));
  }
  return tensors;
}

std::string write_checkpoint(const std::string& path, const RunRecord& record,
                             const History& history, const std::vector<LazyTensor>& state,
                             const WriteProgress& progress, const Links& links) {
  std::string hash = state_hash(record.step, state);
  const ArchiveFields fields = {
      .numbers = {{"format_version", checkpoint_format}, {"step", record.step}},
      .labels = {{"state_hash", hash}, {"written_by", "lockstep " + version()}},
      .texts = {{"recipe", recipe_text(record.recipe)}, {"run", record_json(record)}},
      .links = links};
  std::vector<LazyTensor> tensors = asset_tensors(record.assets);
  tensors.insert(tensors.end(), state.begin(), state.end());
  std::erase_if(tensors, [&](const LazyTensor& tensor) { return links.contains(tensor.name); });
  tensors.push_back(table_of("history/train", history.steps));
  tensors.push_back(table_of("history/val", history.validations));
  for (const auto& [name, points] : history.metrics) {
    tensors.push_back(table_of(metric_prefix + name, points));
  }
  write_archive(path, fields, std::move(tensors), progress);
  return hash;
}

Checkpoint read_checkpoint(const std::string& path) {
  Archive archive = read_archive(path);
  const ArchiveFields& fields = archive.fields;
  Checkpoint checkpoint = {path, field(fields.numbers, "format_version", path)};
  if (checkpoint.format > checkpoint_format) {
    throw NewerFormat(ExitCode::bad_input,
                      fmt::format("{} has format version {}, and this lockstep reads up to {}; use "
                                  "the release that wrote it, or a later one",
                                  path, checkpoint.format, checkpoint_format));
  }
  checkpoint.recipe_text = field(fields.texts, "recipe", path);
  checkpoint.record = parse_record(field(fields.texts, "run", path), checkpoint.recipe_text, path);
  follow_links(archive, path);
  for (LazyTensor& tensor : archive.tensors) {
    if (tensor.name == "history/train") {
      checkpoint.history.steps = rows_of<History::Step>(tensor.load());
    } else if (tensor.name == "history/val") {
      checkpoint.history.validations = rows_of<History::Validation>(tensor.load());
    } else if (tensor.name.starts_with(metric_prefix)) {
      checkpoint.history.metrics[tensor.name.substr(metric_prefix.size())] =
          rows_of<History::Point>(tensor.load());
    } else if (tensor.name.starts_with(asset_prefix)) {
      std::string& bytes = checkpoint.record.assets[tensor.name.substr(asset_prefix.size())];
      bytes.resize(tensor.bytes());
      tensor.read(0, std::as_writable_bytes(std::span(bytes)));
    } else {
      checkpoint.state.push_back(std::move(tensor));
    }
  }

  // read_archive() has checked the file's hash. This one also detects corruption before the write.
  checkpoint.state_hash = state_hash(checkpoint.record.step, checkpoint.state);
  if (checkpoint.state_hash != field(fields.labels, "state_hash", path)) {
    refuse("{} is damaged: its tensors do not give its state hash", path);
  }
  migrate(checkpoint, field(fields.texts, "run", path));
  return checkpoint;
}

}  // namespace lockstep
