#include <boost/test/unit_test.hpp>
#include <cmath>
#include <filesystem>
#include <thread>

#include "lockstep/core/random.hpp"
#include "lockstep/formats/archive.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "lockstep/formats/ini.hpp"
#include "lockstep/formats/predictions.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using namespace std::string_literals;

namespace {

Tensor floats(const Shape& shape, const std::vector<float>& values) {
  Tensor tensor = Tensor::zeros(DType::f32, shape);
  std::copy(values.begin(), values.end(), tensor.as<float>().begin());
  return tensor;
}

NamedTensor noise(const std::string& name, DType type, const Shape& shape) {
  NamedTensor named = {name, Tensor::zeros(type, shape)};
  RandomSequence random(random_key(1, name));
  for (uint32_t& word : named.tensor.as<uint32_t>()) {
    word = random.word();
  }
  return named;
}

std::vector<TensorView> views(const std::vector<NamedTensor>& tensors) {
  std::vector<TensorView> result(tensors.size());
  std::transform(tensors.begin(), tensors.end(), result.begin(), std::mem_fn(&NamedTensor::view));
  return result;
}

std::vector<LazyTensor> lazy_views(const std::vector<NamedTensor>& tensors) {
  std::vector<LazyTensor> result(tensors.size());
  std::ranges::transform(views(tensors), result.begin(), lazy);
  return result;
}

void check_equal(const std::vector<NamedTensor>& read, const std::vector<NamedTensor>& written) {
  BOOST_REQUIRE_EQUAL(read.size(), written.size());
  for (size_t i = 0; i < read.size(); ++i) {
    BOOST_CHECK_EQUAL(read[i].name, written[i].name);
    BOOST_CHECK(read[i].tensor.dtype == written[i].tensor.dtype);
    BOOST_CHECK(read[i].tensor.shape == written[i].tensor.shape);
    BOOST_CHECK(read[i].tensor.bytes == written[i].tensor.bytes);
  }
}

// Sorted by name.
std::vector<NamedTensor> awkward_tensors() {
  return {noise("/", DType::f32, {1}),
          noise("model/", DType::f32, {2}),
          noise("model/%2F", DType::i32, {3}),
          noise("model/.", DType::f64, {}),
          noise("model//conv/1 \xFF", DType::f32, {2, 3, 4}),
          noise("model/empty", DType::f32, {3, 0}),
          noise("steps", DType::i64, {})};
}

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string ini_summary(const std::string& text) {
  std::string summary;
  for (const IniLine& line : parse_ini(text, "r.ini")) {
    summary += line.name + "=" + line.value + "|";
  }
  return summary;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(formats)

BOOST_AUTO_TEST_CASE(an_atomic_file_replaces_the_old_one_only_on_commit) {
  const Scratch scratch;
  const std::string path = write_file(scratch.path("f"), "old");
  AtomicFile(path).write("abandoned");
  BOOST_CHECK_EQUAL(read_file(path), "old");
  BOOST_CHECK(!std::filesystem::exists(path + ".partial"));

  AtomicFile file(path);
  file.write("new");
  file.commit();
  BOOST_CHECK_EQUAL(read_file(path), "new");
  CHECK_CONTAINS(error_of([&] { AtomicFile(scratch.path("no/f")).commit(); }, ExitCode::failure),
                 "no/f: No such file");
  CHECK_CONTAINS(error_of([&] { AtomicFile(scratch.path("")).commit(); }, ExitCode::failure),
                 "not a regular file");
}

BOOST_AUTO_TEST_CASE(an_archive_keeps_every_name_shape_and_text) {
  const Scratch scratch;
  const ArchiveFields fields = {{{"step", -(1LL << 60)}},
                                {{"empty", ""}, {"hash", "abc"}},
                                {{"empty", ""}, {"log/long", std::string(200'000, 'x') + '\0'}}};
  const std::vector<NamedTensor> tensors = awkward_tensors();
  write_archive(scratch.path("a.h5"), fields, lazy_views(tensors));
  const Archive archive = read_archive(scratch.path("a.h5"));
  BOOST_CHECK(archive.fields.numbers == fields.numbers);
  BOOST_CHECK(archive.fields.labels == fields.labels);
  BOOST_CHECK(archive.fields.texts == fields.texts);
  std::vector<NamedTensor> loaded(archive.tensors.size());
  std::ranges::transform(archive.tensors, loaded.begin(), [](const LazyTensor& tensor) {
    return NamedTensor{tensor.name, tensor.load()};
  });
  check_equal(loaded, tensors);

  const hdf5::Lock lock;
  const hdf5::Handle file = hdf5::open_file(scratch.path("a.h5"));
  const hdf5::Handle dataset(H5Dopen2(file, "/model/empty", H5P_DEFAULT));
  BOOST_CHECK_EQUAL(shape_text(hdf5::shape_of(dataset)), "3x0");
}

BOOST_AUTO_TEST_CASE(archives_written_at_once_in_any_tensor_order_have_the_same_bytes) {
  const Scratch scratch;
  std::vector<NamedTensor> tensors = awkward_tensors();
  tensors.push_back(noise("wide", DType::f32, {3 << 19}));
  std::vector<LazyTensor> reversed = lazy_views(tensors);
  std::reverse(reversed.begin(), reversed.end());
  int reports = 0;
  std::thread other([&] { write_archive(scratch.path("a"), {}, reversed); });
  write_archive(scratch.path("b"), {}, lazy_views(tensors), [&] { ++reports; });
  other.join();
  BOOST_CHECK(read_file(scratch.path("a")) == read_file(scratch.path("b")));
  BOOST_CHECK_EQUAL(reports,
                    6 + 2);  // a piece of each small tensor with values, and two of the wide
}

BOOST_AUTO_TEST_CASE(an_archives_tensors_can_be_read_in_pieces_after_the_file_is_replaced) {
  const Scratch scratch;
  const std::vector<NamedTensor> tensors = {noise("wide", DType::f32, {3 << 19})};
  write_archive(scratch.path("a"), {}, lazy_views(tensors));
  const Archive archive = read_archive(scratch.path("a"));
  write_archive(scratch.path("a"), {}, {});
  std::vector<std::byte> bytes;
  archive.tensors.at(0).for_each_piece([&](std::span<const std::byte> piece) {
    BOOST_CHECK_LT(piece.size(), tensors[0].tensor.bytes.size());
    bytes.insert(bytes.end(), piece.begin(), piece.end());
  });
  BOOST_CHECK(bytes == tensors[0].tensor.bytes);
}

BOOST_AUTO_TEST_CASE(a_flipped_bit_in_any_byte_of_an_archive_is_refused) {
  const Scratch scratch;
  const std::string path = scratch.path("a.h5");
  write_archive(path, {{{"step", 7}}}, lazy_views({noise("model/w", DType::f32, {5})}));
  const std::string good = read_file(path);
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  for (std::streamoff at = 0; at < std::ssize(good); ++at) {
    file.seekp(at).put(static_cast<char>(good[at] ^ (1 << at % 8))).flush();
    CHECK_CONTAINS(error_of([&] { read_archive(path); }), path);
    file.seekp(at).put(good[at]).flush();
  }
  for (const size_t length : {size_t{0}, size_t{9}, size_t{100}, good.size() - 1}) {
    write_file(path, good.substr(0, length));
    CHECK_CONTAINS(error_of([&] { read_archive(path); }), "truncated");
  }
  write_file(path, "lr = 0.1\n");
  CHECK_CONTAINS(error_of([&] { read_archive(path); }), "not a lockstep archive");
  CHECK_CONTAINS(error_of([&] { read_archive(scratch.path("none")); }), "No such file");
}

BOOST_AUTO_TEST_CASE(safetensors_round_trip) {
  const Scratch scratch;
  const std::vector<NamedTensor> tensors = {noise("a \"b\"", DType::f32, {3}),
                                            noise("count", DType::i64, {}),
                                            noise("none", DType::f32, {0, 2})};
  write_safetensors(scratch.path("w"), views(tensors), {{"format", "pt"}});
  BOOST_CHECK(is_safetensors(scratch.path("w")));
  BOOST_CHECK(!is_safetensors(write_file(scratch.path("text"), "12345678{}")));
  check_equal(read_safetensors(scratch.path("w")), tensors);
}

BOOST_AUTO_TEST_CASE(narrow_safetensors_types_are_widened) {
  const Scratch scratch;
  const std::string header = R"({"b":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]},
    "h":{"dtype":"F16","shape":[3],"data_offsets":[2,8]},
    "i":{"dtype":"I8","shape":[],"data_offsets":[8,9]}})";
  const auto tensors = read_safetensors(write_file(
      scratch.path("w"), safetensors_bytes(header, "\xC0\xBF\x00\x3E\x01\x00\x00\xFC\xFE"s)));
  BOOST_CHECK_EQUAL(tensors.at(0).tensor.as<float>()[0], -1.5F);
  BOOST_CHECK(tensors.at(1).tensor.bytes == floats({3}, {1.5F, 0x1p-24F, -INFINITY}).bytes);
  BOOST_CHECK_EQUAL(tensors.at(2).tensor.as<int64_t>()[0], -2);
}

BOOST_AUTO_TEST_CASE(a_safetensors_header_cannot_promise_more_than_the_file_holds) {
  const Scratch scratch;
  const auto error = [&](const std::string& header) {
    write_file(scratch.path("w"), safetensors_bytes(header, "1234"));
    return error_of([&] { read_safetensors(scratch.path("w")); });
  };
  CHECK_CONTAINS(
      error(R"({"w":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}})"),
      "truncated");
  CHECK_CONTAINS(
      error(R"({"w":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})"),
      "do not fit");
  CHECK_CONTAINS(error(R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},
                           "b":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})"),
                 "overlaps");
  CHECK_CONTAINS(error(R"({"w":{"dtype":"F8_E4M3"}})"), "'F8_E4M3'");
  CHECK_CONTAINS(error(R"({"w":3})"), "'dtype'");
  CHECK_CONTAINS(error(R"({"w")"), "not valid JSON");
}

BOOST_AUTO_TEST_CASE(recipes_are_read_as_people_type_them) {
  for (const std::string& text :
       {"min-lr = 0.1\ndata = a#b\n"s, "\xEF\xBB\xBFMIN_LR=0.1\r\n\r\nData = \"a#b\""s,
        "# title\r[train] ; all\r  min lr : 0.1  # low\r\tdata\t=\t'a#b' ; here\r"s,
        "--min-lr 0.1\n--data=\u201Ca#b\u201D\nmin-lr\u00A0=\u00A00.1\n"s}) {
    BOOST_CHECK_EQUAL(ini_summary(text), "min-lr=0.1|data=a#b|");
  }
  BOOST_CHECK_EQUAL(ini_summary("--nesterov # on\nmean = # none"), "nesterov=true|mean=|");
  CHECK_CONTAINS(error_of([] { ini_summary("a = 1\r\n\r\nMy recipe"); }), "r.ini, line 3");
  CHECK_CONTAINS(error_of([] { ini_summary("lr = 1\nLR = 2"); }), "'2' here and '1' on line 1");
  CHECK_CONTAINS(error_of([] { ini_summary("data = \"a"); }), "quotes");
  CHECK_CONTAINS(error_of([] { read_ini("/"); }), "Is a directory");
}

BOOST_AUTO_TEST_CASE(recipe_files_are_utf8) {
  const Scratch scratch;
  const auto read = [&](const std::string& bytes) {
    return read_ini(write_file(scratch.path("r.ini"), bytes));
  };
  CHECK_CONTAINS(error_of([&] { read("lr = 1\ndata = caf\xE9\n"); }), "line 2 is not UTF-8");
  CHECK_CONTAINS(error_of([&] { read("\xFF\xFEl\0r\0"s); }), "line 1 is not UTF-8");
  CHECK_CONTAINS(error_of([&] { read("l\0r\0"s); }), "line 1 is not UTF-8");
  BOOST_CHECK_EQUAL(read(ini_line("data", "caf\xE9")).at(0).value, "caf\xE9");
}

BOOST_AUTO_TEST_CASE(any_value_survives_a_recipe_file) {
  const std::vector<std::string> pieces = {" ", "\t", "\n", "\r",  "\0"s, "#", ";",      "\"",
                                           "'", "\\", "=",  "x41", "a",   "[", "\u00A0", "\u201C"};
  RandomSequence random(3);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string value;
    for (int64_t left = random.below(6); left > 0; --left) {
      value += pieces[random.below(std::ssize(pieces))];
    }
    BOOST_CHECK_EQUAL(ini_summary(ini_line("data", value)), "data=" + value + "|");
  }
}

BOOST_AUTO_TEST_CASE(messages_replace_what_is_not_utf8) {
  BOOST_CHECK_EQUAL(valid_utf8("caf\u00E9"), "caf\u00E9");
  BOOST_CHECK_EQUAL(valid_utf8("caf\xE9 \xE2\x82"), "caf\uFFFD \uFFFD");
  BOOST_CHECK_EQUAL(excerpt("a\nb"), "'a?b'");
}

BOOST_AUTO_TEST_CASE(only_well_formed_utf8_is_taken_for_it) {
  // Overlong, a surrogate, beyond U+10FFFF, cut short, and a stray continuation byte.
  for (std::string_view bad :
       {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\x80"}) {
    std::string before;
    for (int i = 0; i < 80; ++i) {
      BOOST_CHECK_EQUAL(utf8_length(before + std::string(bad) + "and more text"), before.size());
      before += i % 19 == 18 ? "\u6771" : "a";
    }
    BOOST_CHECK(!is_utf8(bad));
    CHECK_CONTAINS(error_of([&] { take_character(bad); }), "not valid UTF-8");
  }
  std::string_view text = "a\u00E9\uFFFF\U0010FFFF";
  BOOST_CHECK(is_utf8(text));
  for (const char32_t expected : std::u32string_view(U"a\u00E9\uFFFF\U0010FFFF")) {
    BOOST_CHECK(take_character(text) == expected);
  }
}

// HDF5's own conversion is the reference.
BOOST_AUTO_TEST_CASE(every_dtype_decodes_as_hdf5_encodes_it) {
  const hdf5::Lock lock;
  for (int code = 0; code <= static_cast<int>(DType::f64); ++code) {
    const auto dtype = static_cast<DType>(code);
    const double third = is_float(dtype) ? -0.375 : (dtype >= DType::i8 ? -128 : 255);
    const std::vector<double> expected = {0, 1, third};
    std::vector<double> stored = expected;
    hdf5::check(H5Tconvert(H5T_NATIVE_DOUBLE, hdf5::native_type(dtype), 3, stored.data(), nullptr,
                           H5P_DEFAULT));
    std::vector<double> decoded(3);
    decode(dtype, std::as_bytes(std::span(stored)).data(), std::span(decoded));
    BOOST_CHECK_MESSAGE(decoded == expected, dtype_name(dtype));
  }
}

BOOST_AUTO_TEST_CASE(class_names_stay_text_in_csv_predictions) {
  const Scratch scratch;
  const auto writer =
      open_prediction_writer(scratch.path("p.CSV"), {2, {2}, true, {"=1+1", "a,\"b\""}});
  writer->append(floats({1, 2}, {0.1F, 0.1F}));
  CHECK_CONTAINS(error_of([&] { writer->commit(); }, ExitCode::failure), "1 of its 2 rows");
  writer->append(floats({1, 2}, {-1, 2}));
  writer->commit();
  BOOST_CHECK_EQUAL(read_file(scratch.path("p.CSV")), R"(row,class,"logit_=1+1","logit_a,""b"""
0,"'=1+1",0.1,0.1
1,"a,""b""",-1,2
)");
}

BOOST_AUTO_TEST_CASE(hdf5_predictions_keep_their_order) {
  const Scratch scratch;
  const auto writer = open_prediction_writer(scratch.path("p.h5"), {3, {2}, true, {"no", "yes"}});
  writer->append(floats({2, 2}, {1, 2, 4, 3}));
  writer->append(floats({1, 2}, {5, 6}));
  writer->commit();

  const hdf5::Lock lock;
  const hdf5::Handle file = hdf5::open_file(scratch.path("p.h5"));
  const auto dataset = [&](const char* name) {
    return hdf5::Handle(H5Dopen2(file, name, H5P_DEFAULT));
  };
  std::vector<float> values(6);
  hdf5::read_slice(dataset("output"), H5T_NATIVE_FLOAT, 0, 0, 3, values.data());
  BOOST_CHECK((values == std::vector<float>{1, 2, 4, 3, 5, 6}));
  std::vector<int> best(3);
  hdf5::read_slice(dataset("class"), H5T_NATIVE_INT, 0, 0, 3, best.data());
  BOOST_CHECK((best == std::vector<int>{1, 0, 1}));
  BOOST_CHECK_EQUAL(hdf5::read_text_list(dataset("class_names")).at(1), "yes");
}

BOOST_AUTO_TEST_SUITE_END()
