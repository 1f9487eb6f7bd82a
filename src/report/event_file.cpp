#include "report/event_file.hpp"

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <tfevents.pb.cc>  // NOLINT(bugprone-suspicious-include)

#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// The bytes, followed by their masked CRC-32C. A TFRecord is a length and a payload in this form.
std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian(std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8U);
}

// Reads `count` bytes and their checksum, and appends both to `record`.
bool read_checked(std::istream& file, size_t count, std::string& bytes, std::string& record) {
  std::string stored(count + sizeof(uint32_t), '\0');
  file.read(stored.data(), std::ssize(stored));
  bytes = stored.substr(0, count);
  record += stored;
  return file.good() && with_checksum(bytes) == stored;
}

bool read_event(std::istream& file, tfevents::Event& event, std::string& record) {
  constexpr uint64_t max_event_bytes = 1 << 30;
  std::string bytes;
  uint64_t length = 0;
  if (!read_checked(file, sizeof length, bytes, record)) {
    return false;
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  return length <= max_event_bytes && read_checked(file, length, bytes, record) &&
         event.ParseFromString(bytes);
}

std::string event_record(int64_t step, tfevents::Event& event) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  event.set_wall_time(now.count());
  event.set_step(step);
  const std::string bytes = event.SerializeAsString();
  return with_checksum(little_endian<uint64_t>(bytes.size())) + with_checksum(bytes);
}

// TensorBoard rejects a whole event if one of its tags is not valid UTF-8.
tfevents::Value& add_tagged(tfevents::Summary& summary, const std::string& tag) {
  tfevents::Value& value = *summary.add_value();
  value.set_tag(valid_utf8(tag));
  return value;
}

}  // namespace

void add_scalar(tfevents::Summary& summary, const std::string& tag, double value) {
  if (!std::isnan(value)) {
    add_tagged(summary, tag).set_simple_value(static_cast<float>(value));
  }
}

void add_histogram(tfevents::Summary& summary, const std::string& tag,
                   std::span<const double> values) {
  tfevents::HistogramProto& histogram = *add_tagged(summary, tag).mutable_histo();
  const auto [low, high] = std::ranges::minmax(values);
  const int buckets = low < high ? 30 : 1;
  const double width = (high - low) / buckets;
  histogram.set_min(low);
  histogram.set_max(high);
  histogram.set_num(static_cast<double>(values.size()));
  for (int bucket = 0; bucket < buckets; ++bucket) {
    histogram.add_bucket_limit(low + width * (bucket + 1));
    histogram.add_bucket(0);
  }
  for (const double value : values) {
    const int at = buckets > 1 ? std::min(static_cast<int>((value - low) / width), buckets - 1) : 0;
    histogram.set_bucket(at, histogram.bucket(at) + 1);
    histogram.set_sum(histogram.sum() + value);
    histogram.set_sum_squares(histogram.sum_squares() + value * value);
  }
}

void add_text(tfevents::Summary& summary, const std::string& tag, const std::string& text) {
  // TensorBoard renders Markdown, which shows an indented block verbatim.
  std::string block = "    ";
  for (const char letter : valid_utf8(text)) {
    block += letter == '\n' ? "\n    " : std::string(1, letter);
  }
  tfevents::Value& value = add_tagged(summary, tag);
  value.mutable_tensor()->set_dtype(tfevents::TensorProto::DT_STRING);
  value.mutable_tensor()->set_tensor_shape("");
  value.mutable_tensor()->add_string_val(block);
  value.mutable_metadata()->mutable_plugin_data()->set_plugin_name("text");
}

std::string summary_record(int64_t step, const tfevents::Summary& summary) {
  tfevents::Event event;
  *event.mutable_summary() = summary;
  return event_record(step, event);
}

std::string opening_records(int64_t first_step) {
  tfevents::Event version;
  version.set_file_version("brain.Event:2");
  tfevents::Event start;
  start.mutable_session_log()->set_status(tfevents::SessionLog::START);
  const std::string first = event_record(0, version);
  return first + event_record(first_step, start);
}

bool read_events(const std::string& path, const EventVisitor& visit) {
  std::ifstream file(path, std::ios::binary);
  bool is_valid = true;
  while (is_valid && file.peek() != EOF) {
    tfevents::Event event;
    std::string record;
    is_valid = read_event(file, event, record);
    if (is_valid) {
      visit(event, record);
    }
  }
  if (!file.is_open() || file.bad()) {
    fail("cannot read {}: {}", path, std::strerror(errno));
  }
  return is_valid;
}

}  // namespace lockstep
