#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <map>
#include <numeric>
#include <set>

#include "data/text/length_buckets.hpp"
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
  CHECK_CONTAINS(refusal("a.txt", counting_tokens(12)), "named *.bin");
  CHECK_CONTAINS(refusal("a.txt", ""), "has 0 tokens");
  CHECK_CONTAINS(refusal("a.txt", "\xFF\xFEx"), "not valid UTF-16");
}

BOOST_AUTO_TEST_CASE(text_is_the_same_however_it_is_saved) {
  const auto fingerprint = [&](const std::string& bytes) {
    return open_dataset(text_request(write_file(path("a.txt"), bytes)))->fingerprint();
  };
  const std::string expected = fingerprint("ä b\nc\n");
  BOOST_CHECK_EQUAL(fingerprint("\uFEFFä b\r\nc\r\n"), expected);
  BOOST_CHECK_EQUAL(fingerprint("\xE4 b\rc\r"), expected);
  BOOST_CHECK_EQUAL(fingerprint({"\xFF\xFE\xE4\0 \0b\0\r\0\n\0c\0\n\0", 16}), expected);
  BOOST_CHECK_NE(fingerprint("ä c\nb\n"), expected);
}

BOOST_AUTO_TEST_CASE(any_bytes_but_zero_are_read_as_valid_text) {
  RandomSequence random(0);
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = "ab";
    for (int64_t left = random.below(6); left > 0; --left) {
      bytes += static_cast<char>(1 + random.below(255));
      bytes.append(random.below(5), static_cast<char>(0x80 + random.below(64)));
    }
    for (const TextLine& line : read_input_lines(write_file(path("a.txt"), bytes)).lines) {
      BOOST_CHECK(valid_utf8(line.text) == line.text);
    }
  }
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
    const auto read = read_input_lines(write_file(path("a.txt"), join(lines, "\r\n"))).lines;
    BOOST_CHECK(std::ranges::equal(read, lines, {}, &TextLine::text));
  }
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
