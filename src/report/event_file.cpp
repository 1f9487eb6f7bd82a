// The field numbers are those of event.proto, summary.proto and tensor.proto in TensorBoard.
// Protobuf's own library would clash with the older copy that Debian's SentencePiece exports.

#include "report/event_file.hpp"

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <string_view>
#include <vector>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

enum EventField {
  wall_time_field = 1,
  step_field,
  version_field,
  summary_field = 5,
  log_field = 7
};
enum ValueField { tag_field = 1, scalar_field, histogram_field = 5, tensor_field = 8, about_field };

enum WireType { varint_wire, fixed64_wire, bytes_wire, fixed32_wire = 5 };

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// Seven bits a byte, the lowest first.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) {
    bytes += static_cast<char>(value | 128);
  }
  return bytes + static_cast<char>(value);
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= static_cast<uint64_t>(byte & 127) << shift;
    if (byte < 128) {
      break;
    }
  }
  return value;
}

class ProtoMessage {
 public:
  ProtoMessage& integer(int field, int64_t value) { return add(field, varint_wire, varint(value)); }
  ProtoMessage& single(int field, float value) {
    return add(field, fixed32_wire, little_endian(value));
  }
  ProtoMessage& real(int field, double value) {
    return add(field, fixed64_wire, little_endian(value));
  }
  ProtoMessage& bytes(int field, const std::string& value) {
    return add(field, bytes_wire, varint(value.size()) + value);
  }
  ProtoMessage& message(int field, const ProtoMessage& value) { return bytes(field, value.text()); }

  const std::string& text() const { return text_; }

 private:
  ProtoMessage& add(int field, WireType type, const std::string& content) {
    text_ += varint(field << 3 | type);
    text_ += content;
    return *this;
  }

  std::string text_;
};

// What the first such field of a message holds; empty if there is none.
std::string_view field_of(std::string_view message, uint64_t field) {
  while (!message.empty()) {
    const uint64_t key = take_varint(message);
    size_t length = (key & 7) == fixed64_wire ? 8 : 4;
    if ((key & 7) == bytes_wire) {
      length = take_varint(message);
    } else if ((key & 7) == varint_wire) {
      std::string_view rest = message;
      take_varint(rest);
      length = message.size() - rest.size();
    }
    if (key >> 3 == field) {
      return message.substr(0, length);
    }
    message.remove_prefix(std::min(length, message.size()));
  }
  return {};
}

// The bytes, and then their CRC-32C, masked as TensorFlow's records have it.
std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian(std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8U);
}

std::string event_record(int64_t step, EventField field, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event = ProtoMessage()
                                .real(wall_time_field, now.count())
                                .integer(step_field, step)
                                .bytes(field, content)
                                .text();
  return with_checksum(little_endian<uint64_t>(event.size())) + with_checksum(event);
}

// TensorBoard rejects a whole event for one byte of a tag that is not UTF-8.
std::string tagged(const std::string& tag, const ProtoMessage& content) {
  const std::string value =
      ProtoMessage().bytes(tag_field, valid_utf8(tag)).text() + content.text();
  return ProtoMessage().bytes(1, value).text();
}

// Reads `count` bytes and their checksum, and adds both to the record.
bool read_checked(std::istream& file, size_t count, std::string& bytes, std::string& record) {
  std::string stored(count + sizeof(uint32_t), '\0');
  file.read(stored.data(), std::ssize(stored));
  bytes = stored.substr(0, count);
  record += stored;
  return file.good() && with_checksum(bytes) == stored;
}

}  // namespace

std::string scalar_summary(const std::string& tag, double value) {
  return tagged(tag, ProtoMessage().single(scalar_field, static_cast<float>(value)));
}

std::string histogram_summary(const std::string& tag, std::span<const double> values) {
  enum { min_field = 1, greatest_field, count_field, sum_field, squares_field, edge, height };
  const auto [least, greatest] = std::ranges::minmax(values);
  const int buckets = least < greatest ? 30 : 1;
  const double width = (greatest - least) / buckets;
  std::vector<double> heights(buckets);
  double sum = 0;
  double squares = 0;
  for (const double value : values) {
    heights[buckets > 1 ? std::min(static_cast<int>((value - least) / width), buckets - 1) : 0] +=
        1;
    sum += value;
    squares += value * value;
  }
  ProtoMessage histogram;
  histogram.real(min_field, least).real(greatest_field, greatest);
  histogram.real(count_field, static_cast<double>(values.size()));
  histogram.real(sum_field, sum).real(squares_field, squares);
  for (int bucket = 0; bucket < buckets; ++bucket) {
    histogram.real(edge, least + width * (bucket + 1)).real(height, heights[bucket]);
  }
  return tagged(tag, ProtoMessage().message(histogram_field, histogram));
}

std::string text_summary(const std::string& tag, const std::string& text) {
  enum { type_field = 1, shape_field, strings_field = 8 };
  constexpr int string_type = 7;
  // TensorBoard reads Markdown, where an indented block is plain text.
  std::string block = "    ";
  for (const char letter : valid_utf8(text)) {
    block += letter == '\n' ? "\n    " : std::string(1, letter);
  }
  ProtoMessage tensor;
  tensor.integer(type_field, string_type).bytes(shape_field, "").bytes(strings_field, block);
  ProtoMessage about;
  about.message(1, ProtoMessage().bytes(1, "text"));  // the name of the plug-in that shows it
  return tagged(tag, ProtoMessage().message(tensor_field, tensor).message(about_field, about));
}

std::string summary_record(int64_t step, const std::string& summary) {
  return event_record(step, summary_field, summary);
}

std::string opening_records(int64_t first_step) {
  constexpr int start_status = 1;
  return event_record(0, version_field, "brain.Event:2") +
         event_record(first_step, log_field, ProtoMessage().integer(1, start_status).text());
}

bool read_events(const std::string& path, const std::function<void(const StoredEvent&)>& visit) {
  constexpr uint64_t longest_event = 1 << 30;
  std::ifstream file(path, std::ios::binary);
  bool is_sound = true;
  while (is_sound && file.peek() != EOF) {
    StoredEvent event;
    std::string bytes;
    uint64_t length = 0;
    is_sound = read_checked(file, sizeof length, bytes, event.record);
    std::memcpy(&length, bytes.data(), sizeof length);
    is_sound =
        is_sound && length <= longest_event && read_checked(file, length, bytes, event.record);
    if (is_sound) {
      std::string_view step = field_of(bytes, step_field);
      event.step = static_cast<int64_t>(take_varint(step));
      event.summary = field_of(bytes, summary_field);
      event.first_tag = field_of(field_of(event.summary, 1), tag_field);
      visit(event);
    }
  }
  if (!file.is_open() || file.bad()) {
    fail("cannot read {}: {}", path, std::strerror(errno));
  }
  return is_sound;
}

}  // namespace lockstep
