#include "data/text/token_file.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <set>

#include "data/spooled_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

// llm.c's files start with 256 int32: a date as the magic number, a version, the count of tokens,
// and zeros. Returns false for a file without such a header.
bool read_llmc_header(TokenFile& file) {
  std::array<int32_t, 256> header = {};
  const std::string start = file.bytes->text(0, sizeof header);
  std::memcpy(header.data(), start.data(), start.size());
  const bool is_gpt2 = header[0] == 20240520;
  if (!is_gpt2 && header[0] != 20240801) {
    const bool ends_in_zeros =
        start.size() == sizeof header && start.find_last_not_of('\0') < sizeof header / 2;
    if (header[0] / 10000 == 2024 && ends_in_zeros) {
      refuse("{} is an llm.c file of the kind {}, but its token files are 20240520 and 20240801",
             file.path, header[0]);
    }
    return false;
  }
  if (header[1] != (is_gpt2 ? 1 : 7)) {
    refuse("{} is an llm.c token file of version {}, but only 1 and 7 are known", file.path,
           header[1]);
  }
  file.dtype = is_gpt2 ? DType::u16 : DType::u32;
  file.offset = sizeof header;
  file.count = header[2];
  file.stated_vocabulary = is_gpt2 ? 50257 : 128256;
  if (file.count < 0 || file.bytes->size() != file.offset + file.count * byte_size(file.dtype)) {
    refuse("{} has {} bytes, but its header lists {} of {}; write or fetch it again", file.path,
           count_text(file.bytes->size()), counted(file.count, "token"), dtype_name(file.dtype));
  }
  return true;
}

void check_is_bare(const TokenFile& file) {
  const std::string start = file.bytes->text(0, 64);
  if (is_git_lfs_pointer(start)) {
    refuse("{} is only a Git LFS pointer; fetch it with git lfs pull", file.path);
  }
  if (start.starts_with("\x93NUMPY") || start.starts_with("PK\x03\x04")) {
    refuse("{} was written by numpy.save or torch.save; write the bare tokens with tofile()",
           file.path);
  }
  if (file.bytes->size() % 2 != 0) {
    refuse(
        "{} has an odd number of bytes, so it is no file of 16-bit or 32-bit tokens; for raw "
        "bytes, "
        "train with --tokens bytes",
        file.path);
  }
}

// The 32-bit words of a small file, or of 16 evenly spaced runs. Each run has an even length and
// starts at an even index, so that 64-bit numbers stay whole.
std::vector<uint32_t> sampled_words(const Storage& bytes) {
  constexpr int64_t run = 2048;
  const int64_t count = bytes.size() / 4;
  const int64_t stride = std::max(run, round_up(ceil_div(count, 16), 2));
  std::vector<uint32_t> words;
  for (int64_t at = 0; at < count; at += stride) {
    const int64_t length = std::min(run, count - at);
    words.resize(words.size() + length);
    bytes.read(4 * at, std::as_writable_bytes(std::span(words).last(length)));
  }
  return words;
}

// The width that a bare file's numbers show, if they show one. In a file of 16-bit tokens, the low
// and the high halves of the 32-bit words are alike. In a file of wider tokens, every high half is
// below 256, because a vocabulary has at most 2^24 tokens, and nearly always below its low half.
std::optional<DType> evident_dtype(const Storage& bytes) {
  constexpr int64_t enough = 16;  // so many words agree by chance once in 2^16 files
  int64_t like_wide = 0;
  int64_t like_narrow = 0;
  int64_t large_lows = 0;
  uint32_t max_low = 0;
  uint32_t max_high = 0;
  bool odd_words_are_zero = true;
  const std::vector<uint32_t> words = sampled_words(bytes);
  for (size_t i = 0; i < words.size(); ++i) {
    const uint32_t low = words[i] & 0xFFFF;
    const uint32_t high = words[i] >> 16;
    // A negative int32, such as the label -100, is no evidence of 16-bit tokens.
    if (high != 0xFFFF) {
      like_wide += high < 256 && low > high ? 1 : 0;
      like_narrow += high >= 256 || low < high ? 1 : 0;
      large_lows += low >= 256 ? 1 : 0;
      max_low = std::max(max_low, low);
      max_high = std::max(max_high, high);
      odd_words_are_zero = odd_words_are_zero && (i % 2 == 0 || words[i] == 0);
    }
  }
  const bool fits_wide = bytes.size() % 4 == 0;
  const bool halves_differ =
      like_wide > 4 * like_narrow || (max_high < 256 && large_lows >= enough);
  if (!fits_wide && like_wide < enough) {
    return DType::u16;
  }
  if (!halves_differ) {
    return like_narrow > 0 ? std::optional(DType::u16) : std::nullopt;
  }
  // A vocabulary that needs the high half also uses the whole range of the low half. Without that,
  // the file may as well alternate between two kinds of 16-bit token.
  const bool is_vocabulary = max_high == 0 || (max_high < 256 && max_low >= 1 << 15);
  if (!fits_wide || like_wide < enough || !is_vocabulary) {
    return std::nullopt;
  }
  if (odd_words_are_zero) {
    return bytes.size() % 8 == 0 ? std::optional(DType::u64) : std::nullopt;
  }
  return DType::u32;
}

// The width of the token files that the run was trained on, if it had any.
std::optional<DType> trained_dtype(const Schema& schema) {
  const Field* tokens = find_field(schema, samples_field);
  if (tokens == nullptr || tokens->stored_dtype == DType::i32) {
    return std::nullopt;
  }
  // Runs of checkpoint formats 1 and 2 read every bare file as 16-bit.
  return tokens->stored_dtype.value_or(DType::u16);
}

void set_bare_dtype(TokenFile& file, DType dtype) {
  if (file.bytes->size() % byte_size(dtype) != 0) {
    refuse(
        "{} has {} bytes, which is no whole number of {} tokens; check the file and --token-dtype",
        file.path, count_text(file.bytes->size()), dtype_name(dtype));
  }
  file.dtype = dtype;
  file.count = file.bytes->size() / byte_size(dtype);
}

}  // namespace

bool is_token_file(const std::string& path) {
  return lower_case(path).ends_with(".bin") || lower_case(path).ends_with(".bin.gz");
}

std::vector<TokenFile> open_token_files(const std::vector<std::string>& paths,
                                        const DataRequest& request) {
  const std::string& option = request.recipe.reading.token_dtype;
  std::vector<TokenFile> files;
  std::vector<size_t> undecided;
  std::set<DType> found;
  for (const std::string& path : paths) {
    TokenFile& file = files.emplace_back(TokenFile{path, open_storage(path)});
    if (read_llmc_header(file)) {
      continue;
    }
    check_is_bare(file);
    const DType stated = option == "uint32" ? DType::u32 : DType::u16;
    if (const auto dtype = option.empty() ? evident_dtype(*file.bytes) : stated) {
      set_bare_dtype(file, *dtype);
      found.insert(*dtype);
    } else {
      undecided.push_back(files.size() - 1);
    }
  }
  const auto usual = found.size() == 1 ? *found.begin() : trained_dtype(request.schema);
  for (const size_t index : undecided) {
    TokenFile& file = files[index];
    if (!usual && file.bytes->size() > 0) {
      refuse(
          "the tokens in {} could have 16 or 32 bits; give --token-dtype uint16 or --token-dtype "
          "uint32",
          file.path);
    }
    set_bare_dtype(file, usual.value_or(DType::u16));
  }
  return files;
}

}  // namespace lockstep::data
