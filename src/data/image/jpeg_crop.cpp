// Most of libjpeg's time goes into Huffman codes, even in the rows that jpeg_skip_scanlines()
// omits, because a block's place in the file is known only from the codes before it. Finding the
// blocks without decoding their coefficients is several times faster. libjpeg then decodes the few
// that a crop needs.
//
// An MCU (minimum coded unit) holds all components' blocks for one rectangle of the image. A block
// is its DC coefficient, as a difference from the component's last one, and then its 63 AC ones.

#include "data/image/jpeg_crop.hpp"

// jpeglib.h needs FILE and size_t.
#include <cstdio>
// It must follow them.
#include <jpeglib.h>

#include <cstdlib>
#include <map>
#include <numeric>
#include <string_view>
#include <vector>

#include "data/image/jpeg_bits.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep::data {
namespace {

constexpr int block_coefficients = 64;
constexpr int max_dc = 2047;  // twice what 8-bit pixels can give

// A crop has other DC differences than its file, whose tables may lack codes for them. So the crop
// has a DC table of its own, in which the code for a difference of n bits is n itself.
constexpr int dc_code_bits = 4;
constexpr int dc_codes = 13;

// Passes over the AC coefficients of a block, several codes at a time.
class AcSkipper {
 public:
  bool assign(const JHUFF_TBL* table) {
    if (table == nullptr || !codes_.assign(table->bits, table->huffval)) {
      return false;
    }
    for (uint32_t bits = 0; bits < groups_.size(); ++bits) {
      groups_[bits] = group_at(bits);
    }
    return true;
  }

  // False at bits that are no code.
  bool skip(BitReader& reader) const {
    for (uint32_t next = 1; next < block_coefficients;) {
      const Group& group = groups_[reader.peek(lookahead)];
      if (next + group.before_last < block_coefficients) [[likely]] {
        reader.skip(group.bits);
        next += group.coefficients;
        continue;
      }
      // The code is a long one, or the block ends within the group.
      const HuffmanTable::Code code = codes_.find(reader.peek(16));
      if (code.length == 0) {
        return false;
      }
      reader.skip(bits_of(code));
      next += coefficients_of(code);
    }
    return true;
  }

 private:
  static constexpr int lookahead = HuffmanTable::lookahead;

  // The codes that lie within one lookahead, with their values.
  struct alignas(4) Group {
    uint8_t bits = 0;
    uint8_t coefficients = 0;
    uint8_t before_last = block_coefficients;  // the coefficients before the last code
  };

  // A symbol's upper half counts zeros, and its lower half the bits of the value after them.
  static int bits_of(HuffmanTable::Code code) { return code.length + code.symbol % 16; }
  static int coefficients_of(HuffmanTable::Code code) {
    const bool ends_block = code.symbol % 16 == 0 && code.symbol != 0xF0;
    return ends_block ? block_coefficients : code.symbol / 16 + 1;
  }

  Group group_at(uint32_t bits) const {
    Group group;
    while (group.bits < lookahead && group.coefficients < block_coefficients) {
      const HuffmanTable::Code code = codes_.find_short((bits << group.bits) % groups_.size());
      if (code.length == 0 || group.bits + code.length > lookahead) {
        break;
      }
      group.before_last = group.coefficients;
      group.bits += bits_of(code);
      group.coefficients += coefficients_of(code);
    }
    return group;
  }

  HuffmanTable codes_;
  std::array<Group, 1 << lookahead> groups_;
};

// Walks through the MCUs of a scan, and copies some.
class ScanCopier {
 public:
  explicit ScanCopier(const jpeg_decompress_struct& jpeg)
      : jpeg_(jpeg),
        unread_(reinterpret_cast<const char*>(jpeg.src->next_input_byte),
                jpeg.src->bytes_in_buffer) {}

  // The bits of the MCUs in `kept`, of `rows` x `columns` in all.
  std::optional<std::string> copy(int64_t rows, int64_t columns, const Box& kept) {
    if (!read_tables()) {
      return std::nullopt;
    }
    // A block grows by at most the 16 bits of its new DC difference.
    std::string out(unread_.size() + 2 * kept.height * kept.width * blocks_.size() + 16, '\0');
    BitWriter writer(out.data());
    interval_.reserve(unread_.size() + padding);
    const int64_t mcus = rows * columns;
    const int64_t interval = jpeg_.restart_interval == 0 ? mcus : jpeg_.restart_interval;
    for (int64_t first = 0; first < mcus; first += interval) {
      const int64_t end = std::min(first + interval, mcus);
      const int64_t marker = end == mcus ? JPEG_EOI : JPEG_RST0 + first / interval % 8;
      if (!read_interval(static_cast<char>(marker)) ||
          !copy_interval(first, end, columns, kept, writer)) {
        return std::nullopt;
      }
    }
    out.resize(writer.finish() - out.data());
    return out;
  }

 private:
  // More than a block's 64 codes and values take, so that bounds are checked once a block.
  static constexpr size_t padding = 512;

  struct Block {
    int component;
    const HuffmanTable* dc;
    const AcSkipper* ac;
  };

  bool read_tables() {
    for (int index = 0; index < jpeg_.num_components; ++index) {
      const jpeg_component_info& component = jpeg_.comp_info[index];
      if (jpeg_.cur_comp_info[index] != &component ||
          std::max(component.dc_tbl_no, component.ac_tbl_no) >= NUM_HUFF_TBLS) {
        return false;
      }
      const auto [dc, is_new_dc] = dc_tables_.try_emplace(component.dc_tbl_no);
      const auto [ac, is_new_ac] = ac_tables_.try_emplace(component.ac_tbl_no);
      if ((is_new_dc && !assign_dc(dc->second, jpeg_.dc_huff_tbl_ptrs[dc->first])) ||
          (is_new_ac && !ac->second.assign(jpeg_.ac_huff_tbl_ptrs[ac->first]))) {
        return false;
      }
      const int count =
          jpeg_.num_components == 1 ? 1 : component.h_samp_factor * component.v_samp_factor;
      blocks_.insert(blocks_.end(), count, {index, &dc->second, &ac->second});
    }
    return true;
  }

  // A symbol is the number of bits of a difference.
  static bool assign_dc(HuffmanTable& codes, const JHUFF_TBL* table) {
    return table != nullptr && codes.assign(table->bits, table->huffval) &&
           std::all_of(table->huffval,
                       table->huffval + std::accumulate(table->bits + 1, table->bits + 17, 0),
                       [](int symbol) { return symbol < 16; });
  }

  // Takes the bytes up to the next marker, which must be this one. Among them, 0xFF is followed by
  // a 0 that is no data.
  bool read_interval(char marker) {
    interval_.clear();
    char follower = 0;
    while (follower == 0) {
      const size_t at = unread_.find('\xFF');
      if (at == std::string_view::npos || at + 1 == unread_.size()) {
        return false;
      }
      follower = unread_[at + 1];
      interval_.append(unread_.substr(0, follower == 0 ? at + 1 : at));
      unread_.remove_prefix(at + 2);
    }
    interval_.append(padding, '\0');
    return follower == marker;
  }

  // The MCUs [first, end) must fill the interval exactly.
  bool copy_interval(int64_t first, int64_t end, int64_t columns, const Box& kept,
                     BitWriter& writer) {
    const auto bits = static_cast<int64_t>(8 * (interval_.size() - padding));
    BitReader reader(interval_.data());
    std::array<int, MAX_COMPS_IN_SCAN> dc = {};
    for (int64_t mcu = first; mcu < end; ++mcu) {
      const int64_t y = mcu / columns;
      const int64_t x = mcu % columns;
      const bool keeps = y >= kept.top && y < kept.bottom() && x >= kept.left && x < kept.right();
      for (const Block& block : blocks_) {
        const HuffmanTable::Code code = block.dc->find(reader.peek(16));
        reader.skip(code.length);
        dc[block.component] += read_value(reader, code.symbol);
        const int64_t ac_start = reader.position();
        if (code.length == 0 || std::abs(dc[block.component]) > max_dc || !block.ac->skip(reader) ||
            reader.position() > bits) {
          return false;
        }
        if (keeps) {
          write_difference(writer, dc[block.component] - written_dc_[block.component]);
          written_dc_[block.component] = dc[block.component];
          writer.copy(interval_.data(), ac_start, reader.position());
        }
      }
    }
    return bits - reader.position() < 8;
  }

  // A negative value is stored as the complement of its magnitude, and so starts with a 0.
  static int read_value(BitReader& reader, int bits) {
    const auto stored = static_cast<int>(reader.peek(16) >> (16 - bits));
    const int is_negative = 1 - static_cast<int>(reader.peek(1));
    reader.skip(bits);
    return stored - is_negative * ((1 << bits) - 1);
  }

  static void write_difference(BitWriter& writer, int difference) {
    const auto bits = static_cast<int>(std::bit_width<unsigned>(std::abs(difference)));
    const int stored = (difference - static_cast<int>(difference < 0)) & ((1 << bits) - 1);
    writer.write(bits << bits | stored, dc_code_bits + bits);
  }

  const jpeg_decompress_struct& jpeg_;
  std::string_view unread_;
  std::string interval_;  // the data between two restart markers, and the padding
  std::map<int, HuffmanTable> dc_tables_;
  std::map<int, AcSkipper> ac_tables_;
  std::vector<Block> blocks_;  // of one MCU
  std::array<int, MAX_COMPS_IN_SCAN> written_dc_ = {};
};

std::string big_endian_16(int64_t number) {
  return {static_cast<char>(number >> 8), static_cast<char>(number)};
}

std::string marker_segment(char marker, const std::string& body) {
  return std::string{'\xFF', marker} + big_endian_16(2 + std::ssize(body)) + body;
}

// The segments SOF1 (the frame), DHT (DC table 0) and SOS (the scan), and then the scan's data.
std::string jpeg_file(const jpeg_decompress_struct& jpeg, const Box& box, std::string_view data) {
  const auto components = static_cast<char>(jpeg.num_components);
  std::string frame = '\x08' + big_endian_16(box.height) + big_endian_16(box.width) + components;
  std::string scan = {components};
  for (int index = 0; index < jpeg.num_components; ++index) {
    const jpeg_component_info& component = jpeg.comp_info[index];
    const auto id = static_cast<char>(index + 1);
    frame += {id, static_cast<char>(16 * component.h_samp_factor + component.v_samp_factor),
              static_cast<char>(component.quant_tbl_no)};
    scan += {id, static_cast<char>(component.ac_tbl_no)};
  }
  scan += {0, block_coefficients - 1, 0};
  std::string table(17 + dc_codes, '\0');
  table[dc_code_bits] = dc_codes;
  std::iota(table.begin() + 17, table.end(), 0);

  std::string file = "\xFF\xD8" + marker_segment('\xC1', frame) + marker_segment('\xC4', table) +
                     marker_segment('\xDA', scan);
  file.reserve(file.size() + data.size() + data.size() / 16);
  for (size_t at = 0; (at = data.find('\xFF')) != std::string_view::npos;) {
    file.append(data.substr(0, at + 1)).push_back('\0');
    data.remove_prefix(at + 1);
  }
  file.append(data).append("\xFF\xD9");
  return file;
}

bool is_one_huffman_scan(const jpeg_decompress_struct& jpeg) {
  return jpeg.progressive_mode == FALSE && jpeg.arith_code == FALSE && jpeg.data_precision == 8 &&
         jpeg.comps_in_scan == jpeg.num_components && jpeg.Ss == 0 &&
         jpeg.Se == block_coefficients - 1;
}

}  // namespace

std::optional<CroppedJpeg> crop_jpeg(const jpeg_decompress_struct& jpeg, const Box& box) {
  const int64_t mcu_height = jpeg.num_components == 1 ? DCTSIZE : DCTSIZE * jpeg.max_v_samp_factor;
  const int64_t mcu_width = jpeg.num_components == 1 ? DCTSIZE : DCTSIZE * jpeg.max_h_samp_factor;
  const int64_t rows = ceil_div(jpeg.image_height, mcu_height);
  const int64_t columns = ceil_div(jpeg.image_width, mcu_width);
  Box kept = {box.top / mcu_height, box.left / mcu_width};
  kept.height = ceil_div(box.bottom(), mcu_height) - kept.top;
  kept.width = ceil_div(box.right(), mcu_width) - kept.left;
  // Walking through a file takes up to a third of the time that decoding it does.
  if (!is_one_huffman_scan(jpeg) || 3 * kept.height * kept.width > 2 * rows * columns) {
    return std::nullopt;
  }
  const std::optional<std::string> data = ScanCopier(jpeg).copy(rows, columns, kept);
  if (!data) {
    return std::nullopt;
  }
  const Box pixels = Box{kept.top * mcu_height, kept.left * mcu_width, kept.height * mcu_height,
                         kept.width * mcu_width}
                         .within(jpeg.image_height, jpeg.image_width);
  return CroppedJpeg{jpeg_file(jpeg, pixels, *data), pixels};
}

}  // namespace lockstep::data
