#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <map>
#include <numeric>
#include <set>

#include "data/text/length_buckets.hpp"
#include "data/text/token_cache.hpp"
#include "data/tokenizers/gpt2_words.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

namespace lockstep::test {
namespace {

DataRequest text_request(const std::string& path, DataUse use = DataUse::evaluation) {
  return {
      .recipe = {.path = path}, .use = use, .samples = SampleKind::text, .text = {.context = 7}};
}

template <class Number>
std::string token_bytes(const std::vector<Number>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

std::string llmc_header(int32_t mark, int32_t version, int32_t count) {
  std::vector<int32_t> header = {mark, version, count};
  header.resize(256);
  return token_bytes(header);
}

// Token i is i, so each says where it stood.
std::string counting_tokens(int64_t count) {
  std::vector<uint16_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return token_bytes(tokens);
}

Tokens targets_of_epoch(const Dataset& data, int64_t epoch = 0) {
  const Grain grain = data.read({.epoch = epoch, .samples = data.info().samples});
  Tokens targets(grain.inputs[1].as<int32_t>().begin(), grain.inputs[1].as<int32_t>().end());
  std::erase(targets, -1);
  return targets;
}

Tokens tokens_from(int64_t first, int64_t end) {
  Tokens tokens(end - first);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(text, Scratch)

BOOST_AUTO_TEST_CASE(evaluation_has_each_target_once_and_the_parts_share_no_token) {
  for (const int64_t count : {8, 15, 28, 29, 30, 100}) {
    DataRequest request = text_request(write_file(path("a.bin"), counting_tokens(count)));
    BOOST_CHECK(targets_of_epoch(*open_dataset(request)) == tokens_from(1, count));
    request.text.held_out = 0.25;
    request.recipe.shuffle = false;
    request.use = DataUse::training;
    BOOST_CHECK(targets_of_epoch(*open_dataset(request)) == tokens_from(1, count * 3 / 4));
    request.use = DataUse::held_out;
    BOOST_CHECK(targets_of_epoch(*open_dataset(request)) == tokens_from(count * 3 / 4 + 1, count));
  }
}

BOOST_AUTO_TEST_CASE(epochs_shift_their_windows_and_together_cover_the_text) {
  for (const int64_t count : {3, 8, 14, 49, 50, 55}) {
    const auto data = open_dataset(
        text_request(write_file(path("a.bin"), counting_tokens(count)), DataUse::training));
    std::set<int32_t> seen;
    for (int64_t epoch = 0; epoch < 100; ++epoch) {
      Tokens targets = targets_of_epoch(*data, epoch);
      std::ranges::sort(targets);
      BOOST_CHECK(targets == tokens_from(targets.front(), targets.back() + 1));
      seen.insert(targets.begin(), targets.end());
    }
    BOOST_CHECK_EQUAL(std::ssize(seen), count - 1);
  }
}

BOOST_AUTO_TEST_CASE(all_token_formats_give_the_same_samples) {
  const std::string bare = counting_tokens(20);
  const auto expected = open_dataset(text_request(write_file(path("bare.bin"), bare)));
  BOOST_CHECK_EQUAL(expected->info().classes, 20);
  write_file(path("gpt2.bin"), llmc_header(20240520, 1, 20) + bare);
  write_file(path("llama.bin"), llmc_header(20240801, 7, 20) + token_bytes(tokens_from(0, 20)));
  write_file(path("part2.bin"), bare.substr(0, 18));
  write_file(path("part3.bin"), "");
  write_file(path("part10.bin"), bare.substr(18));
  const std::map<std::string, int64_t> vocabularies = {
      {"gpt2.bin", 50257}, {"llama.bin", 128256}, {"part*.bin", 20}};
  for (const auto& [name, vocabulary] : vocabularies) {
    const auto data = open_dataset(text_request(path(name)));
    BOOST_CHECK(targets_of_epoch(*data) == tokens_from(1, 20));
    BOOST_CHECK_EQUAL(data->fingerprint(), expected->fingerprint());
    BOOST_CHECK_EQUAL(data->info().classes, vocabulary);
  }
}

BOOST_AUTO_TEST_CASE(bad_files_are_refused_with_the_cause) {
  const auto refusal = [&](const std::string& name, const std::string& bytes) {
    DataRequest request = text_request(write_file(path(name), bytes));
    request.text.vocabulary = 10;
    return error_of([&] { open_dataset(request); });
  };
  CHECK_CONTAINS(refusal("a.bin", "abc"), "odd number of bytes");
  CHECK_CONTAINS(refusal("a.bin", llmc_header(20240520, 1, 9) + "ab"), "header lists 9 tokens");
  CHECK_CONTAINS(refusal("a.bin", llmc_header(20240520, 2, 0)), "version 2");
  CHECK_CONTAINS(refusal("a.bin", counting_tokens(12)), "a.bin, token 11 is 10");
  CHECK_CONTAINS(refusal("a.bin", llmc_header(20240522, 1, 0)), "of the kind 20240522");
  CHECK_CONTAINS(refusal("a.bin", llmc_header(20240520, 1, 1) + "abcd"), "1 token of uint16");
  CHECK_CONTAINS(refusal("a.bin", "\x93NUMPY.."), "tofile()");
  CHECK_CONTAINS(refusal("a.txt", counting_tokens(12)), "named *.bin");
  CHECK_CONTAINS(refusal("a.txt", ""), "has 0 tokens");
}

BOOST_AUTO_TEST_CASE(a_bare_file_is_read_at_its_own_width) {
  RandomSequence random(5);
  for (const int64_t vocabulary : {2, 4, 65, 300, 50257, 65536, 65537, 128256, 5'000'000}) {
    for (const int64_t padding : {0, 9}) {
      // Of every ten tokens, `padding` are the last of the vocabulary, or the first.
      Tokens tokens(4000 + 2 * random.below(50));
      for (size_t i = 0; i < tokens.size(); ++i) {
        const bool pads = i >= tokens.size() - tokens.size() * padding / 10;
        tokens[i] = static_cast<int32_t>(pads ? (vocabulary % 2) * (vocabulary - 1)
                                              : random.below(vocabulary));
      }
      std::map<DType, std::string> files = {
          {DType::u32, token_bytes(tokens)},
          {DType::u64, token_bytes(std::vector<uint64_t>(tokens.begin(), tokens.end()))}};
      if (vocabulary <= 65536) {
        files[DType::u16] = token_bytes(std::vector<uint16_t>(tokens.begin(), tokens.end()));
      }
      for (const auto& [dtype, bytes] : files) {
        const auto data = open_dataset(text_request(write_file(path("a.bin"), bytes)));
        BOOST_CHECK_MESSAGE(targets_of_epoch(*data) == Tokens(tokens.begin() + 1, tokens.end()),
                            vocabulary << " tokens as " << dtype_name(dtype));
        BOOST_CHECK(data->info().schema[0].stored_dtype == dtype);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(an_unclear_width_comes_from_the_option_other_files_or_the_schema) {
  const Tokens wide = {6, 7};
  const Tokens narrow = {0, 6, 0, 7, 0};
  DataRequest request = text_request(write_file(path("b.bin"), token_bytes(Tokens{5, 6, 7})));
  const auto targets = [&] { return targets_of_epoch(*open_dataset(request)); };
  CHECK_CONTAINS(error_of(targets), "--token-dtype uint32");
  request.schema = {{.name = samples_field}};  // as migrated
  BOOST_CHECK(targets() == narrow);
  request.schema[0].stored_dtype = DType::u32;
  BOOST_CHECK(targets() == wide);
  request.recipe.reading.token_dtype = "uint16";
  BOOST_CHECK(targets() == narrow);

  write_file(path("a.bin"), token_bytes(tokens_from(0, 40)));
  request = text_request(path("*.bin"));
  BOOST_CHECK_EQUAL(targets().size(), 42);
  BOOST_CHECK((open_dataset(request)->files() == std::vector{path("a.bin"), path("b.bin")}));

  // A cut file, negative labels, and 16-bit tokens of two kinds in turn.
  Tokens labels = tokens_from(0, 100);
  std::fill_n(labels.begin(), 50, -100);
  for (const auto& [bytes, cause] :
       std::map<std::string, std::string>{{token_bytes(tokens_from(0, 40)) + "ab", "--token-dtype"},
                                          {token_bytes(labels), "token 1 is 4294967196"},
                                          {token_bytes(Tokens(40, 0x0003012C)), "--token-dtype"}}) {
    request = text_request(write_file(path("a.bin"), bytes));
    CHECK_CONTAINS(error_of(targets), cause);
  }
}

BOOST_AUTO_TEST_CASE(text_is_read_in_the_named_encoding_or_refused) {
  const auto read = [&](const std::string& bytes, const std::string& encoding) {
    std::string text;
    for (const TextLine& line : read_input_lines(write_file(path("a.txt"), bytes), encoding)) {
      text += line.text + "|";
    }
    return text;
  };
  BOOST_CHECK_EQUAL(read("\uFEFFä b\r\nc\r\n", ""), "ä b|c|");
  BOOST_CHECK_EQUAL(read("\xE4 b\rc\r", "cp1252"), "ä b|c|");
  BOOST_CHECK_EQUAL(read("\xE4\xE0", "cp1251"), "да|");
  BOOST_CHECK_EQUAL(read("\xE0 a", "cp1258"), "à a|");
  BOOST_CHECK_EQUAL(read("plain", "cp1251"), "plain|");
  BOOST_CHECK_EQUAL(read({"\xFE\xFF\0\xE4\0\r\0\n\0c", 10}, "utf-16"), "ä|c|");
  BOOST_CHECK_EQUAL(read({"\xFF\xFE\xE4\0", 4}, "UTF-16LE"), "ä|");
  // Characters and the converter's state cross the edges of blocks.
  std::string expected = "a";
  std::string shifted = "a\x1B$B";
  for (int i = 0; i < 40000; ++i) {
    expected += "東";
    shifted += "El";
  }
  BOOST_CHECK(read(shifted, "iso-2022-jp") == expected + "|");

  const auto refusal = [&](const std::string& bytes, const std::string& encoding) {
    return error_of([&] { read(bytes, encoding); });
  };
  CHECK_CONTAINS(refusal("a\nb\n\xE4\n", ""),
                 "line 3 is not UTF-8 text; name the file's --encoding");
  CHECK_CONTAINS(refusal(std::string(70000, '\n') + "\xE2\x82", ""), "line 70001");
  CHECK_CONTAINS(refusal({"a\0b\0", 4}, ""), "--encoding");
  CHECK_CONTAINS(refusal({"\xFF\xFEx\0", 4}, ""), "--encoding");
  CHECK_CONTAINS(refusal({"x\0\n\0y", 5}, "utf-16le"), "line 2 is not utf-16le text");
  CHECK_CONTAINS(refusal("ä", "cp1252"), "is UTF-8, but --encoding is cp1252");
  CHECK_CONTAINS(refusal("a", "klingon"), "iconv -l");
}

BOOST_AUTO_TEST_CASE(lines_and_characters_survive_the_edges_of_chunks) {
  const std::vector<std::string> parts = {"a", "é", "東", "🙂", " ", "\rx"};
  for (int64_t trial = 0; trial < 6; ++trial) {
    RandomSequence random(trial);
    // Odd trials have a line without a blank that is longer than a chunk.
    std::vector<std::string> lines(trial % 2 == 0 ? 4000 : 2);
    for (size_t i = 1; i < lines.size(); ++i) {
      while (lines[i].size() < 1'200'000 / (lines.size() - 1)) {
        lines[i] += parts[random.below(trial % 2 == 0 ? 6 : 4)];
      }
    }
    const auto read = read_input_lines(write_file(path("a.txt"), join(lines, "\r\n")), "");
    BOOST_CHECK(std::ranges::equal(read, lines, {}, &TextLine::text));
  }
}

BOOST_AUTO_TEST_CASE(a_damaged_sentencepiece_model_is_refused) {
  // Two pieces in protobuf's wire format: <unk>, and a NUL byte, which no trie can hold.
  const std::string model("\x0A\x09\x0A\x05<unk>\x18\x02\x0A\x05\x0A\x01\0\x18\x01", 18);
  CHECK_CONTAINS(error_of([&] { open_tokenizer(data::tokenizer_assets("sentencepiece", model)); }),
                 "SentencePiece says");
}

BOOST_AUTO_TEST_CASE(gpt2_merges_by_rank_within_words) {
  write_file(path("merges.txt"), "#version: 0.2\nb c\na b\nĠ a\nĠa bc\n' s\nĊ Ċ\nĠ Ġ\n");
  const auto tokenizer = open_tokenizer(read_tokenizer(path("merges.txt")));
  // Visible ASCII counts from '!', and the merges from 256.
  const std::map<std::string, Tokens> cases = {{"abc abc", {64, 256, 259}},
                                               {"ab's", {257, 260}},
                                               {"a   a", {64, 262, 258}},
                                               {"a\n\nb\n\n", {64, 198, 198, 65, 261}},
                                               {"1a<|endoftext|> ", {16, 64, 263, 220}}};
  for (const auto& [words, tokens] : cases) {
    BOOST_CHECK_MESSAGE(tokenizer->encode(words) == tokens, words);
  }
  RandomSequence random(0);
  std::string words;
  for (int i = 0; i < 5000; ++i) {
    append_character(words,
                     i % 5 == 0 ? 1 + random.below(0xD000) : U"abc 's\n🙂"[random.below(8)]);
  }
  BOOST_CHECK(tokenizer->decode(tokenizer->encode(words)) == words);
}

// The bars are where Hugging Face's tokenizers 0.23 splits these texts for openai-community/gpt2.
BOOST_AUTO_TEST_CASE(gpt2_splits_every_script_as_hugging_face_does) {
  const std::vector<std::string> cases = {
      "we|'re| sure| it|'ll| DO|'|S| x|''|s| | 1|,|234|.|5|%|\n\n| end|  ",
      "नमस|्|त|े| द|ु|न|ि|य|ा| १२३",
      "மழ|ை| ப|ெ|ய|்|க|ி|றத|ு",
      "สว|ั|สด|ี|คร|ั|บ| ๑๒",
      "\u0645|\u064E|\u0631|\u0652|\u062D|\u064E|\u0628|\u064B|\u0627| \u0661\u0662\u0663|x",
      "\u05E9|\u05B8\u05C1|\u05DC\u05D5|\u05B9|\u05DD",
      "東京は|2024|年|、|Ⅻ|章|〇",
      "한국어| ㉠| Привет| ёж",
      "e|\u0301|te|\u0301| Ⓐ|b| x|²½",
      "👩\u200D🔬| ok|🇩🇪",
      "a|\u00A0|\u00A0|b|\u3000| c|\u180E\u180E|d|\u2028|e|\034\034|f|\013|\013|g",
      "𑼄𑼅|'s| 𑽐|!|𱍐"};
  data::Gpt2Words words;
  for (const std::string& expected : cases) {
    std::string whole = expected;
    std::erase(whole, '|');
    std::vector<std::string> found;
    for (std::string_view rest = whole; !rest.empty(); rest.remove_prefix(found.back().size())) {
      found.emplace_back(words.first(rest));
    }
    BOOST_CHECK_EQUAL(join(found, "|"), expected);
  }
}

BOOST_AUTO_TEST_CASE(gpt2_tokens_do_not_depend_on_the_edges_of_chunks) {
  const auto tokenizer = data::gpt2_tokenizer("a a\nĠ a\n' l\n'l l\nĠ Ġ\nÂ ł\nÂł Ġ\n! <\n");
  const std::vector<std::string> parts = {"a",      " ", "\n",     "'",       "l",
                                          "\u00A0", "!", "<|endo", "ftext|>", "<|endoftext|>"};
  RandomSequence random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::string whole;
    std::string rest;
    Tokens tokens;
    for (int i = 0; i < 40; ++i) {
      const std::string& part = parts[random.below(std::ssize(parts))];
      whole += part;
      std::string_view text = rest += part;
      std::ranges::copy(tokenizer->encode_prefix(text), std::back_inserter(tokens));
      rest = std::string(text);
    }
    std::ranges::copy(tokenizer->encode(rest), std::back_inserter(tokens));
    BOOST_CHECK_MESSAGE(tokens == tokenizer->encode(whole), whole);
  }
  CHECK_CONTAINS(error_of([&] { tokenizer->encode("a\xF0"); }), "not valid UTF-8");
}

BOOST_AUTO_TEST_CASE(a_corpus_is_tokenised_once_and_its_cache_is_never_stale) {
  namespace fs = std::filesystem;
  DataRequest request = text_request(write_file(path("a.txt"), "one"));
  request.cache_folder = path("cache");
  Assets tokenizer = data::tokenizer_assets("gpt2", "a b");
  int calls = 0;
  const auto open = [&] {
    return data::TokenCache(request, {path("a.txt")}, tokenizer, [&](data::SpooledFile& out) {
      const std::string content = "tokens of " + read_file(path("a.txt"));
      out.append(std::as_bytes(std::span(content)));
      ++calls;
    });
  };
  // Opens the corpus twice, as a job with a held-out part does. Returns how often it tokenised.
  const auto job = [&] {
    calls = 0;
    for (const data::TokenCache& cache : {open(), open()}) {
      cache.write();
      BOOST_CHECK_EQUAL(cache.content()->text(0, 99), "tokens of " + read_file(path("a.txt")));
    }
    return calls;
  };
  const auto check_one_more = [&] {
    BOOST_CHECK_EQUAL(job(), 1);
    BOOST_CHECK_EQUAL(job(), 0);
  };
  check_one_more();
  const std::string file = fs::directory_iterator(path("cache"))->path();
  const std::string intact = read_file(file);
  for (const std::string& damaged : {"T" + intact.substr(1), intact.substr(0, 40), std::string()}) {
    write_file(file, damaged);
    check_one_more();
  }
  write_file(file + ".partial", "half");
  write_file(path("cache/my.tokens"), "a user's");
  write_file(path("a.txt"), "two");
  check_one_more();
  tokenizer[tokenizer_asset] = "b c";
  check_one_more();
  request.recipe.reading.encoding = "cp1251";
  check_one_more();
  BOOST_CHECK_EQUAL(std::distance(fs::directory_iterator(path("cache")), {}), 2);
  BOOST_CHECK_EQUAL(read_file(path("cache/my.tokens")), "a user's");

  {
    const data::TokenCache cache = open();
    fs::remove_all(path("cache"));
    BOOST_CHECK_EQUAL(cache.content()->text(0, 99), "tokens of two");
  }
  write_file(path("cache"), "no folder can be made here");
  BOOST_CHECK_EQUAL(job(), 1);
}

BOOST_AUTO_TEST_CASE(buckets_keep_the_budget_and_hold_each_pair_once_an_epoch) {
  for (const int64_t budget : {61, 256, 1000}) {
    RandomSequence random(budget);
    std::vector<data::PairLengths> lengths(3000);
    for (data::PairLengths& pair : lengths) {
      pair.target = 2 + random.below(50);
      pair.source = pair.target + random.below(11);
    }
    const data::LengthBuckets buckets(lengths, budget);
    std::set<std::vector<int64_t>> shapes;
    std::set<std::vector<int64_t>> contents;
    for (const int64_t epoch : {0, 1}) {
      std::vector<int> uses(lengths.size());
      for (int64_t i = 0; i < buckets.size(); ++i) {
        const auto [shape, pairs] = buckets.shuffled(i, 0, epoch);
        BOOST_REQUIRE(std::ssize(pairs) <= shape.rows);
        BOOST_REQUIRE(shape.rows * std::ranges::max(shape.lengths) <= budget);
        for (const int64_t pair : pairs) {
          ++uses[pair];
          BOOST_REQUIRE(lengths[pair].source <= shape.lengths[0]);
          BOOST_REQUIRE(lengths[pair].target <= shape.lengths[1]);
        }
        shapes.insert({shape.rows, shape.lengths[0], shape.lengths[1]});
        contents.insert(pairs);
      }
      BOOST_CHECK_EQUAL(std::ranges::count(uses, 1), std::ssize(uses));
    }
    BOOST_CHECK_LT(shapes.size(), 100);
    BOOST_CHECK_GT(std::ssize(contents), buckets.size());
  }
}

BOOST_AUTO_TEST_CASE(a_bucket_is_filled_while_count_times_longest_fits) {
  const data::LengthBuckets buckets({{6, 2}, {2, 4}, {2, 2}, {6, 6}, {2, 2}, {4, 2}, {20, 2}}, 12);
  const std::vector<std::vector<int64_t>> expected = {{2, 4, 1}, {5, 0}, {3}, {6}};
  BOOST_REQUIRE_EQUAL(buckets.size(), std::ssize(expected));
  for (int64_t i = 0; i < buckets.size(); ++i) {
    BOOST_CHECK(buckets.sorted(i).pairs == expected[i]);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::test
