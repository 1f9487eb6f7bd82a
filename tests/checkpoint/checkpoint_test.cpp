#include "lockstep/checkpoint/checkpoint.hpp"

#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <numeric>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/formats/archive.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

// A run folder with the checkpoints of steps 1 and 2.
struct TwoCheckpoints {
  Scratch scratch;
  RunFolder folder{scratch.path("run")};
  std::string older_hash = save(1);
  std::string newer_hash = save(2);
  std::string newer_path = folder.checkpoint_path(2);
  std::string newer_bytes = read_file(newer_path);

  std::string save(int64_t step) const {
    std::vector<float> weights(100);
    std::iota(weights.begin(), weights.end(), static_cast<float>(step));
    const TensorView tensor = {"model/w", DType::f32, {10, 10}, std::as_bytes(std::span(weights))};
    const History history = {.steps = std::vector<History::Step>(step, {2.3, 0.1, 1})};
    folder.prepare({.step = step}, "");
    return write_checkpoint(folder.checkpoint_path(step), {.step = step}, history, {lazy(tensor)});
  }

  void check_falls_back() const {
    const NewestCheckpoint newest = folder.newest_checkpoint();
    BOOST_REQUIRE_EQUAL(newest.checkpoint.value_or(Checkpoint{}).state_hash, older_hash);
    BOOST_REQUIRE_EQUAL(newest.faults.size(), 1);
    CHECK_CONTAINS(newest.faults[0], newer_path);
  }

  // The file's own hash is recomputed, so only the later checks can detect the change.
  void rewrite_newer(const std::function<void(Archive&)>& change) const {
    Archive archive = read_archive(newer_path);
    change(archive);
    write_archive(newer_path, archive.fields, archive.tensors);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(checkpoints, TwoCheckpoints)

BOOST_AUTO_TEST_CASE(a_sound_checkpoint_gives_its_state) {
  BOOST_CHECK_NE(newer_hash, older_hash);
  BOOST_CHECK_EQUAL(read_checkpoint(newer_path).state_hash, newer_hash);
  BOOST_CHECK(folder.newest_checkpoint().faults.empty());
}

// One bit in each thousandth of the file, so that the header, HDF5's tables and the data all get
// some.
BOOST_AUTO_TEST_CASE(a_bit_flipped_at_any_of_1000_places_is_noticed) {
  constexpr int64_t places = 1000;
  const int64_t bits = 8 * std::ssize(newer_bytes);
  RandomSequence random(1, 0);
  for (int64_t place = 0; place < places; ++place) {
    const int64_t bit = place * bits / places + random.below(bits / places);
    std::string bytes = newer_bytes;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << (bit % 8)));
    write_file(newer_path, bytes);
    BOOST_TEST_CONTEXT("bit " << bit) {
      check_falls_back();
    }
  }
}

BOOST_AUTO_TEST_CASE(a_file_of_any_other_length_is_noticed) {
  for (size_t length = 0; length < newer_bytes.size(); length += 101) {
    write_file(newer_path, newer_bytes.substr(0, length));
    check_falls_back();
  }
  write_file(newer_path, newer_bytes + '\0');
  check_falls_back();
}

BOOST_AUTO_TEST_CASE(a_weight_that_changed_on_the_way_to_the_file_is_noticed) {
  rewrite_newer([](Archive& archive) {
    LazyTensor& weights = archive.tensors.back();
    weights.read = [read = weights.read](int64_t first, std::span<std::byte> out) {
      read(first, out);
      out[7] ^= std::byte{1};
    };
  });
  check_falls_back();
}

BOOST_AUTO_TEST_CASE(a_checkpoint_under_the_name_of_another_step_is_passed_over) {
  write_file(newer_path, read_file(folder.checkpoint_path(1)));
  check_falls_back();
}

BOOST_AUTO_TEST_CASE(a_later_format_is_refused_and_not_taken_for_damage) {
  rewrite_newer([](Archive& archive) { ++archive.fields.numbers["format_version"]; });
  CHECK_CONTAINS(error_of([&] { folder.newest_checkpoint(); }), "use the release that wrote it");
}

BOOST_AUTO_TEST_CASE(an_option_of_a_later_release_is_refused_and_not_taken_for_damage) {
  rewrite_newer([](Archive& archive) { archive.fields.texts["recipe"] += "novelty = 1\n"; });
  CHECK_CONTAINS(error_of([&] { folder.newest_checkpoint(); }), "uses --novelty");
}

BOOST_AUTO_TEST_SUITE_END()
