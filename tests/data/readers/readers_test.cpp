// Files written by other libraries are tested in tests/e2e/test_data_formats.py.

#include <boost/test/unit_test.hpp>
#include <cmath>
#include <filesystem>

#include "data/rows.hpp"
#include "data/samples.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using namespace std::string_literals;
using Floats = std::vector<float>;
using Integers = std::vector<int32_t>;
using Labels = std::vector<int32_t>;
using Names = std::vector<std::string>;
using Options = std::vector<std::pair<std::string, std::string>>;

namespace {

struct Files {
  DataRequest request(const std::string& bytes, Options options = {},
                      DataUse use = DataUse::training) const {
    options.emplace_back("data", write_file(scratch.path("t"), bytes));
    options.emplace_back("shuffle", "false");
    return request_for(options, use);
  }

  std::string error(const std::string& bytes, const Options& options = {}) const {
    return error_of([&] { open_dataset(request(bytes, options)); });
  }

  Floats inputs(const std::string& bytes, const Options& options = {}) const {
    return values_of<float>(read_all(*open_dataset(request(bytes, options))).inputs[0]);
  }

  Scratch scratch;
};

std::string npy_bytes(const std::string& type, const std::string& shape,
                      const std::string& values) {
  const std::string header =
      "{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + ", }\n";
  return "\x93NUMPY\x01\x00"s + static_cast<char>(header.size()) + '\0' + header + values;
}

// An array of shape {1, values}.
template <class Value>
std::string npy_row(const std::string& type, const std::vector<Value>& values) {
  return npy_bytes("'" + type + "'", fmt::format("(1, {})", values.size()),
                   {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)});
}

struct IntegerFiles : Files {
  std::unique_ptr<Dataset> open_integers(const std::string& bytes,
                                         const Options& options = {}) const {
    DataRequest integers = request(bytes, options, DataUse::prediction);
    integers.input_dtype = DType::i32;
    return open_dataset(integers);
  }
};

// The table {{1.5, -2, cat}, {0.25, 400, dog}, {7, 8, cat}}, with each choice made at random.
std::string table_as_people_save_it(RandomSequence& random) {
  const auto pick = [&](const Names& choices) {
    return choices[random.below(std::ssize(choices))];
  };
  const std::string delimiter = pick({",", ";", "\t", "|"});
  const std::string point = delimiter == "," ? "." : pick({".", ","});
  const std::string end = pick({"", delimiter}) + pick({"\n", "\r\n", "\r"});
  const std::string empty_row = delimiter + delimiter + end;
  const std::string footer = end + "# the end" + end;
  std::string text = pick({"", "\xEF\xBB\xBF"}) + pick({"", "Pets of 2024" + end, "# pets" + end});
  std::vector<Names> rows = {
      {"1" + point + "5", "-2", "cat"}, {"0" + point + "25", "4E+2", "dog"}, {"+7", "8", "cat"}};
  if (random.below(2) == 1) {
    rows.insert(rows.begin(), {"size", "mass", pick({"label", "Class", "TARGET"})});
  }
  for (const Names& row : rows) {
    text += pick({"", "", end, empty_row});
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string quote = pick({"", "", "\""});
      for (const std::string& piece : {column == 0 ? "" : delimiter, pick({"", " "}), quote,
                                       row[column], quote, pick({"", " ", "\u00A0"})}) {
        text += piece;
      }
    }
    text += &row == &rows.back() ? pick({"", end, footer}) : end;
  }
  return text;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_csv, Files)

BOOST_AUTO_TEST_CASE(a_table_reads_the_same_however_it_was_saved) {
  RandomSequence random(24);
  for (int trial = 0; trial < 600; ++trial) {
    const std::string text = table_as_people_save_it(random);
    BOOST_TEST_CONTEXT(text) {
      const Grain grain = read_all(*open_dataset(request(text, {{"label-column", "last"}})));
      BOOST_CHECK((values_of<float>(grain.inputs[0]) == Floats{1.5, -2, 0.25, 400, 7, 8}));
      BOOST_CHECK((values_of<int32_t>(grain.inputs[1]) == Labels{0, 1, 0}));
    }
  }
}

BOOST_AUTO_TEST_CASE(the_habits_of_numpy_pandas_and_excel_are_understood) {
  const Floats expected = {1, 2, 3, 4};
  BOOST_CHECK(inputs("# a b label\n1.0e+00  2 0\n 3 4 1 \n") == expected);
  BOOST_CHECK(inputs(",0,1,label\n7,1,2,0\n8,3,4,1\n") == expected);
  BOOST_CHECK(inputs("0,1,2,3\n9,1,2,0\n9,3,4,1\n",
                     {{"label-column", "4"}, {"ignore-columns", "first"}}) == expected);
  BOOST_CHECK(inputs("sep=;\nlabel;a;b\n#f00;1;2\n#0f0;3;4\n") == expected);
  BOOST_CHECK(inputs("ID,a,b,Pet_Kind\nx,1,2,0\ny,3,4,1\n",
                     {{"label-column", "pet kind"}, {"ignore-columns", "id"}}) == expected);
}

BOOST_AUTO_TEST_CASE(a_final_ctrl_z_is_named_and_never_becomes_a_class_or_a_row) {
  for (const char* end : {"\x1A", "\x1A\r\n", "\x1A\x1A\x1A", "\x1A,,\n", "\x1A,5,6\n"}) {
    CHECK_CONTAINS(error("label,a,b\ncat,1,2\ndog,3,4\n"s + end), "line 4 has the byte 0x1A");
  }
  CHECK_CONTAINS(error("a,label\n1,cat\n2,dog\n3,dog\x1A"), "line 4 has the byte 0x1A");
  std::string long_table = "a;label\n";  // beyond the rows that choose the delimiter
  for (int row = 0; row < 2000; ++row) {
    long_table += "1;cat\n";
  }
  CHECK_CONTAINS(error(long_table + "2;dog\x1A"), "line 2002 has the byte 0x1A");
}

BOOST_AUTO_TEST_CASE(a_bad_cell_is_named_by_line_and_column) {
  CHECK_CONTAINS(error("a,b,label\r\n\r\n1,2,0\r\n3,1\r\n"),
                 "line 4, column 3: the row has 2 cells");
  CHECK_CONTAINS(error("a,b,label\n1,2,0\n3,4,1,5\n"), "line 3, column 4: the row has 4 cells");
  CHECK_CONTAINS(error("a,b,label\n,,cat\n3,4,dog\n"), "line 2, column 1 ('a'): the cell is empty");
  CHECK_CONTAINS(error("a,b,label\n1,2,0\n3,4,\n"),
                 "line 3, column 3 ('label'): the cell is empty");
  CHECK_CONTAINS(error("a,b,label\n1,2,\"x\ny\"\n#N/A,4,z\n"),
                 "line 4, column 1 ('a'): '#N/A' is not");
  CHECK_CONTAINS(error("a,b,label\n1,1e39,0\n"), "column 2 ('b'): '1e39' is not a finite");
  CHECK_CONTAINS(error("a,label\n1,0\n\n2,1.5\n"), "line 4: the label is 1.5");
  CHECK_CONTAINS(error("a,label\n1,0\n2,1\n3,?\n"), "line 4: the label '?' is text");
  CHECK_CONTAINS(error("a,label\n1,cat\n2,Cat\n"), "'cat' on line 2 and 'Cat' on line 3");
  CHECK_CONTAINS(error("a,label\n1,0\n2,\"1\n"), "line 3: a quote is never closed");
}

BOOST_AUTO_TEST_CASE(what_is_ambiguous_names_the_option_that_settles_it) {
  CHECK_CONTAINS(error("1,2,0\n3,4,1\n"), "--label-column");
  CHECK_CONTAINS(error("a,species\n1,cat\n"), "--label-column");
  CHECK_CONTAINS(error("a,class,label\n1,0,0\n"), "--label-column");
  CHECK_CONTAINS(error("a;label\n1,234;0\n"), "--decimal");
  CHECK_CONTAINS(error("a;label\n1,5;0\n1.234;0\n"), "'1,5' on line 2 and '1.234' on line 3");
  BOOST_CHECK((inputs("a;label\n1,250;0\n0,5;0\n") == Floats{1.25, 0.5}));
  BOOST_CHECK((inputs("a;label\n1,250;0\n", {{"decimal", "point"}}) == Floats{1250}));
  BOOST_CHECK(
      (inputs("a;label\n1.250;0\n-1.250,5;0\n", {{"decimal", "comma"}}) == Floats{1250, -1250.5}));
  CHECK_CONTAINS(error("a;label\n1.25;0\n", {{"decimal", "comma"}}), "--decimal point");
}

BOOST_AUTO_TEST_CASE(later_files_follow_the_training_sets_classes_and_columns) {
  const DataInfo training =
      open_dataset(request("A,B,label\n1,2,dog\n3,4,caf\xE9\n5,6,7\n"))->info();
  BOOST_CHECK((training.class_names == Names{"7", "caf\u00E9", "dog"}));
  const auto later = [&](const std::string& text, DataUse use) {
    DataRequest next = request(text, {}, use);
    next.classes = training.classes;
    next.class_names = training.class_names;
    next.feature_names = training.feature_names;
    next.input_shape = training.input_shape;
    return read_all(*open_dataset(next));
  };
  const Grain grain = later("label,note,b,a\ndog,ok,2,1\n", DataUse::evaluation);
  BOOST_CHECK((values_of<float>(grain.inputs[0]) == Floats{1, 2}));
  BOOST_CHECK((values_of<int32_t>(grain.inputs[1]) == Labels{2}));
  BOOST_CHECK((values_of<int32_t>(later("a,b,label\n1,2,7\n", DataUse::evaluation).inputs[1]) ==
               Labels{0}));
  for (const char* text : {"1,2\n", "b,a\n2,1\n", "a,label,b\n1,,2\n"}) {
    BOOST_CHECK((values_of<float>(later(text, DataUse::prediction).inputs[0]) == Floats{1, 2}));
  }
  CHECK_CONTAINS(error_of([&] { later("a,b,label\n1,2,cow\n", DataUse::evaluation); }), "'cow'");
  CHECK_CONTAINS(error_of([&] { later("a,c,label\n1,2,dog\n", DataUse::evaluation); }),
                 "lacks the feature 'b'");
}

BOOST_AUTO_TEST_CASE(regression_takes_several_target_columns) {
  DataRequest regression = request("u,a,v\n0.5,1,-2\n1.5,3,4\n", {{"label-column", "v,u"}});
  regression.targets = TargetKind::values;
  const Grain grain = read_all(*open_dataset(regression));
  BOOST_CHECK_EQUAL(shape_text(grain.inputs[1].shape), "2x2");
  BOOST_CHECK((values_of<float>(grain.inputs[1]) == Floats{-2, 0.5, 4, 1.5}));
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_FIXTURE_TEST_SUITE(data_integer_inputs, IntegerFiles)

BOOST_AUTO_TEST_CASE(whole_numbers_arrive_exactly_with_the_fingerprint_of_floats) {
  const std::pair<std::string, Integers> cases[] = {
      {npy_row<int64_t>("<i8", {16'777'217, INT32_MAX, INT32_MIN}),
       {16'777'217, INT32_MAX, INT32_MIN}},
      {npy_row<double>("<f8", {16'777'217, -3, 3.0000000001}), {16'777'217, -3, 3}},
      {npy_row<float>("<f4", {0, -7, 0x1p30F}), {0, -7, 1 << 30}},
      {npy_row<uint16_t>("<f2", {0x3C00, 0xC000}), {1, -2}},
      {npy_row<uint16_t>(">u2", {0x0100}), {1}},
      {npy_row<uint8_t>("|b1", {0, 1}), {0, 1}},
      {npy_row<uint8_t>("|u1", {0, 7, 255}), {0, 7, 255}},
      {"a,b,c\n16777217,-0,1e3\n", {16'777'217, 0, 1000}}};
  for (const auto& [bytes, expected] : cases) {
    const auto dataset = open_integers(bytes);
    const Tensor found = read_all(*dataset).inputs[0];
    BOOST_CHECK(found.dtype == DType::i32 && (found.shape == Shape{1, std::ssize(expected)}));
    BOOST_CHECK(values_of<int32_t>(found) == expected);
    BOOST_CHECK_EQUAL(dataset->fingerprint(),
                      open_dataset(request(bytes, {}, DataUse::prediction))->fingerprint());
  }
}

BOOST_AUTO_TEST_CASE(shuffled_and_cropped_grains_hold_what_the_float_ones_do) {
  std::string table = "a,b,c,d,e,f,g,h,i,j,k,l,label\n";
  for (int cell = 0; cell < 13 * 20; ++cell) {
    table += std::to_string(cell) + (cell % 13 == 12 ? "\n" : ",");
  }
  DataRequest cropped =
      request(table, {{"sample-shape", "2x3x2"}, {"crop-size", "1x2"}, {"augment", "flip"}});
  cropped.recipe.shuffle = true;
  const Grain floats = read_all(*open_dataset(cropped));
  cropped.input_dtype = DType::i32;
  const Grain integers = read_all(*open_dataset(cropped));
  BOOST_CHECK(integers.inputs[0].shape == floats.inputs[0].shape);
  BOOST_CHECK(std::ranges::equal(integers.inputs[0].as<int32_t>(), floats.inputs[0].as<float>()));
  BOOST_CHECK(integers.inputs[1].bytes == floats.inputs[1].bytes);
}

BOOST_AUTO_TEST_CASE(other_values_are_refused_on_opening_with_their_place) {
  const std::pair<std::string, const char*> cases[] = {
      {"a,b\n1,2\n\n3,4.5\n", "t, line 4: value 1 is 4.5, but the model takes whole numbers"},
      {npy_row<int64_t>("<i8", {1, int64_t{1} << 31}), "t, row 0: value 1 is 2147483648"},
      {npy_row<int64_t>("<i8", {INT32_MIN - int64_t{1}}), "value 0 is -2147483649"},
      {npy_row<uint32_t>("<u4", {UINT32_MAX}), "fit int32"},
      {npy_row<double>("<f8", {16'777'216.5}), "value 0 is 16777216.5"},
      {npy_row<float>("<f4", {1, NAN}), "t, row 0: value 1 is nan"}};
  for (const auto& refused : cases) {
    CHECK_CONTAINS(error_of([&] { open_integers(refused.first); }), refused.second);
  }
}

BOOST_AUTO_TEST_CASE(a_value_that_the_scan_did_not_see_is_refused_when_it_is_read) {
  const auto dataset = open_integers(npy_row<float>("<f4", {1, 2}));
  for (const float value : {2.5F, NAN, INFINITY}) {
    write_file(scratch.path("t"), npy_row<float>("<f4", {1, value}));
    CHECK_CONTAINS(error_of([&] { read_all(*dataset); }), "t, row 0: value 1 is");
  }
}

BOOST_AUTO_TEST_CASE(a_uint8_input_refuses_what_would_wrap_around) {
  DataRequest bytes = request("a,b\n255,256\n", {}, DataUse::prediction);
  bytes.input_dtype = DType::u8;
  CHECK_CONTAINS(error_of([&] { read_all(*open_dataset(bytes)); }), "holds 256");
}

BOOST_AUTO_TEST_CASE(normalization_must_leave_whole_numbers) {
  const Grain shifted = read_all(*open_integers("a,b\n1,2\n", {{"mean", "1"}}));
  BOOST_CHECK((values_of<int32_t>(shifted.inputs[0]) == Labels{0, 1}));
  CHECK_CONTAINS(error_of([&] {
                   read_all(*open_integers("a,b\n1,2\n", {{"std", "2"}}));
                 }),
                 "gives 0.5");
  CHECK_CONTAINS(error_of([&] {
                   read_all(*open_integers("a,b\n16777219,2\n", {{"mean", "1"}}));
                 }),
                 "below 2^24");
}

BOOST_AUTO_TEST_CASE(synthetic_data_gives_the_signs_of_its_floats) {
  DataRequest synthetic = request_for({{"data", "synthetic"}, {"synthetic-samples", "8"}});
  const Tensor floats = read_all(*open_dataset(synthetic)).inputs[0];
  synthetic.input_dtype = DType::i32;
  const Tensor integers = read_all(*open_dataset(synthetic)).inputs[0];
  BOOST_CHECK(
      std::ranges::equal(integers.as<int32_t>(), floats.as<float>(),
                         [](int32_t id, float value) { return id == (value > 0 ? 1 : 0); }));
}

BOOST_AUTO_TEST_CASE(a_table_and_a_float32_file_make_one_set) {
  const std::string table = write_file(scratch.path("a.csv"), "a,b\n16777217,2\n");
  const std::string array = write_file(scratch.path("b.npy"), npy_row<float>("<f4", {3, 4}));
  const std::pair<std::string, Integers> cases[] = {{table + "," + array, {16'777'217, 2, 3, 4}},
                                                    {array + "," + table, {3, 4, 16'777'217, 2}}};
  for (const auto& [paths, expected] : cases) {
    DataRequest both = request_for({{"data", paths}}, DataUse::prediction);
    const auto floats = open_dataset(both);
    both.input_dtype = DType::i32;
    const auto integers = open_dataset(both);
    BOOST_CHECK(values_of<int32_t>(read_all(*integers).inputs[0]) == expected);
    BOOST_CHECK_EQUAL(integers->fingerprint(), floats->fingerprint());
    BOOST_CHECK_EQUAL(integers->info().summary, floats->info().summary);
  }
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_FIXTURE_TEST_SUITE(data_limits, Files)

BOOST_AUTO_TEST_CASE(a_header_cannot_promise_more_than_its_file_holds) {
  CHECK_CONTAINS(error(idx_bytes({4'000'000'000, 1000, 1000}, "abc")), "truncated");
  CHECK_CONTAINS(error(idx_bytes({1 << 30, 1 << 30, 1 << 30}, "")), "beyond the limit");
  CHECK_CONTAINS(error(idx_bytes(Shape(9, 1), "a")), "9 axes");
  CHECK_CONTAINS(error(idx_bytes({0, 3}, "")), "empty");
  CHECK_CONTAINS(error(idx_bytes({2}, "abc")), "1 byte more");
  CHECK_CONTAINS(error(idx_bytes({2, 2}, "").substr(0, 9)), "truncated");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(100000000000, 8)", "abcd")), "truncated");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(-1,)", "abcd")), "beyond the limit");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(99999999999999999999,)", "")), "damaged");
  CHECK_CONTAINS(error(npy_bytes("'|O'", "(1,)", "abcd")), "plain numbers");
  CHECK_CONTAINS(error("\x93NUMPY\x02\x00\xFF\xFF\xFF\xFF"s), "beyond the limit");
}

BOOST_AUTO_TEST_CASE(other_kinds_of_file_are_named) {
  CHECK_CONTAINS(error(""), "empty");
  CHECK_CONTAINS(error("\x80\x02}q\x01"), "pickle");
  CHECK_CONTAINS(error("MATLAB 5.0 MAT-file\0\x01IM"s), "-v7.3");
  CHECK_CONTAINS(error("\x1F\x8B\x08\0\0\0\0\0\0\x03\x63"s), "truncated gzip");
  CHECK_CONTAINS(error("To be, or not to be\n"), "no rows of numbers");
  CHECK_CONTAINS(error(idx_bytes({1, 2}, "ab")), "+LABELS");
}

BOOST_AUTO_TEST_CASE(the_slab_cache_drops_the_least_recently_used) {
  data::SlabCache cache;
  std::vector<int64_t> loaded;
  for (const int64_t index : {0, 1, 2, 0, 3, 0, 2, 1}) {
    cache.get({nullptr, index}, [&] {
      loaded.push_back(index);
      return std::vector<std::byte>(24 << 20);  // the third passes the capacity
    });
  }
  BOOST_CHECK((loaded == std::vector<int64_t>{0, 1, 2, 3, 1}));
}

BOOST_AUTO_TEST_CASE(a_spool_continues_on_disk_once_its_memory_is_used_up) {
  data::SpooledFile spool("test");
  std::vector<int64_t> piece(100'003);
  constexpr int64_t pieces = 680;  // 519 MiB
  for (int64_t index = 0; index < pieces; ++index) {
    piece.front() = index;
    piece.back() = -index;
    spool.append(std::as_bytes(std::span(piece)));
  }
  for (int64_t index = 0; index < pieces; ++index) {
    spool.read(index * std::ssize(piece) * 8, std::as_writable_bytes(std::span(piece)));
    BOOST_CHECK(piece.front() == index && piece.back() == -index);
  }
  CHECK_CONTAINS(error_of([&] { spool.check_room(int64_t{1} << 60); }), "lockstep pack");
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_FIXTURE_TEST_SUITE(data_pack, Files)

BOOST_AUTO_TEST_CASE(a_packed_set_is_the_same_set_under_the_same_options) {
  const std::string packed = scratch.path("packed.h5");
  for (const char* text : {"a,b,label\n1,2,1\n3,4,2\n", "a,b,label\n1,2,=dog\n3,4,cat\n"}) {
    DataRequest original = request(text, {{"label-offset", "1"}, {"sample-shape", "1x2x1"}});
    const auto before = open_dataset(original);
    BOOST_CHECK_EQUAL(pack_dataset(original, packed, 2, [](int64_t, int64_t) {}).fingerprint,
                      before->fingerprint());
    original.recipe.path = packed;
    const auto after = open_dataset(original);
    BOOST_CHECK_EQUAL(after->fingerprint(), before->fingerprint());
    BOOST_CHECK(after->info().class_names == before->info().class_names);
    BOOST_CHECK((after->info().feature_names == Names{"a", "b"}));
    BOOST_CHECK((values_of<int32_t>(read_all(*after).inputs[1]) == Labels{0, 1}));
  }
}

BOOST_AUTO_TEST_CASE(an_abandoned_pack_leaves_no_file) {
  const auto stop_midway = [](int64_t done, int64_t samples) {
    if (done > 0 && done < samples) {
      fail("stopped");
    }
  };
  const DataRequest synthetic = request_for({{"data", "synthetic"}});
  CHECK_CONTAINS(error_of([&] { pack_dataset(synthetic, scratch.path("p.h5"), 2, stop_midway); },
                          ExitCode::failure),
                 "stopped");
  BOOST_CHECK(std::filesystem::is_empty(scratch.path("")));
}

BOOST_AUTO_TEST_CASE(the_fingerprint_notices_a_changed_value_label_or_order) {
  const auto fingerprint = [&](const std::string& rows) {
    return open_dataset(request("a,label\n" + rows))->fingerprint();
  };
  for (const char* changed : {"1,0\n2.5,1\n", "1,0\n2,0\n", "2,1\n1,0\n", "1,0\n"}) {
    BOOST_CHECK_NE(fingerprint(changed), fingerprint("1,0\n2,1\n"));
  }
}

BOOST_AUTO_TEST_SUITE_END()
