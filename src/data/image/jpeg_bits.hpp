#pragma once

// The entropy-coded data of a JPEG: bits, highest first, and Huffman codes (ITU-T T.81, annex F).

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace lockstep::data {

inline uint64_t to_or_from_big_endian(uint64_t word) {
  return std::endian::native == std::endian::big ? word : __builtin_bswap64(word);
}

inline uint64_t load_big_endian(const char* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return to_or_from_big_endian(word);
}

// Checks no bounds, and loads up to 16 bytes beyond its position.
class BitReader {
 public:
  explicit BitReader(const char* bytes) : start_(bytes), next_(bytes) { skip(0); }

  int64_t position() const { return 8 * (next_ - start_) - held_; }

  // From 1 to 16 bits.
  uint32_t peek(int count) const { return bits_ >> (64 - count); }

  // At most 31 bits. The refill comes first, so that it does not wait for `count`.
  void skip(uint32_t count) {
    bits_ |= load_big_endian(next_) >> held_;
    next_ += (63 - held_) / 8;
    bits_ <<= count;
    held_ = (held_ | 56) - count;
  }

 private:
  const char* start_;
  const char* next_;
  uint64_t bits_ = 0;
  uint32_t held_ = 0;
};

// Checks no bounds, and stores up to 8 bytes beyond its position.
class BitWriter {
 public:
  explicit BitWriter(char* bytes) : next_(bytes) {}

  // From 1 to 56 bits.
  void write(uint64_t value, int64_t count) {
    bits_ = bits_ << count | value;
    held_ += count;
    const uint64_t word = to_or_from_big_endian(bits_ << (64 - held_));
    std::memcpy(next_, &word, sizeof(word));
    next_ += held_ / 8;
    held_ %= 8;
  }

  // The bits [begin, end) of `bytes`.
  void copy(const char* bytes, uint64_t begin, uint64_t end) {
    for (uint64_t at = begin; at < end; at += 56) {
      const auto count = static_cast<int64_t>(std::min<uint64_t>(end - at, 56));
      write(load_big_endian(bytes + at / 8) << at % 8 >> (64 - count), count);
    }
  }

  // Fills the last byte with ones. Returns the end.
  char* finish() {
    write(0x7F, 7);
    return next_;
  }

 private:
  char* next_;
  uint64_t bits_ = 0;
  uint64_t held_ = 0;
};

class HuffmanTable {
 public:
  struct Code {
    uint8_t length = 0;  // 0 if no code matches
    uint8_t symbol = 0;
  };

  static constexpr int lookahead = 11;

  // counts[n] codes have n bits, for n from 1 to 16. False if they are more than can exist.
  bool assign(std::span<const uint8_t, 17> counts, std::span<const uint8_t, 256> symbols) {
    uint32_t code = 0;
    uint32_t index = 0;
    for (uint8_t length = 1; length <= 16; ++length, code *= 2) {
      if (code + counts[length] >= 1U << length || index + counts[length] > symbols.size()) {
        return false;
      }
      offsets_[length] = index - code;
      for (int i = 0; i < counts[length]; ++i, ++code, ++index) {
        symbols_[index] = symbols[index];
        if (const int spare = lookahead - length; spare >= 0) {
          std::fill_n(&short_codes_[code << spare], 1 << spare, Code{length, symbols[index]});
        }
      }
      ends_[length] = code;
    }
    return true;
  }

  // The code at the start of `lookahead` bits, if they hold all of it.
  Code find_short(uint32_t bits) const { return short_codes_[bits]; }

  // The code at the start of 16 bits.
  Code find(uint32_t bits) const {
    Code found = find_short(bits >> (16 - lookahead));
    for (uint8_t length = lookahead + 1; found.length == 0 && length <= 16; ++length) {
      if (const uint32_t code = bits >> (16 - length); code < ends_[length]) {
        found = {length, symbols_[code + offsets_[length]]};
      }
    }
    return found;
  }

 private:
  std::array<Code, 1 << lookahead> short_codes_;
  std::array<uint32_t, 17> ends_ = {};     // by length: one more than the last code
  std::array<uint32_t, 17> offsets_ = {};  // by length: from a code to its place in symbols_
  std::array<uint8_t, 256> symbols_ = {};
};

}  // namespace lockstep::data
