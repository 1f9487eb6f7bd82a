#include <boost/test/unit_test.hpp>
#include <cmath>

#include "data/samples.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using namespace std::string_literals;
using Floats = std::vector<float>;
using Labels = std::vector<int32_t>;
using Names = std::vector<std::string>;

namespace {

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
  CHECK_CONTAINS(error("a,b,label\n1,2,\"x\ny\"\n1O,4,z\n"), "line 4, column 1 ('a'): '1O' is not");
  CHECK_CONTAINS(error("a,b,label\n1,1e39,0\n"), "column 2 ('b'): '1e39' is not a finite");
  CHECK_CONTAINS(error("a,label\n1,0\n\n2,1.5\n"), "line 4: the label is 1.5");
  CHECK_CONTAINS(error("a,label\n1,0\n2,1\n3,l\n"), "line 4: the label 'l' is text");
  CHECK_CONTAINS(error("a,label\n1,Co\n2,CO\n"), "'Co' on line 2 and 'CO' on line 3");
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

BOOST_AUTO_TEST_CASE(one_clear_number_settles_the_separators_of_its_file) {
  BOOST_CHECK((inputs("a,label\n\"2,500\",0\n\"1,000.5\",1\n") == Floats{2500, 1000.5}));
  BOOST_CHECK((inputs("a,b,label\n\"2,500\",0.5,0\n") == Floats{2500, 0.5}));
  BOOST_CHECK((inputs("a;label\n2.500;0\n1.000,5;1\n") == Floats{2500, 1000.5}));
  BOOST_CHECK((inputs("a;label\n2\u202F500,5;0\n1'000;1\n") == Floats{2500.5, 1000}));
  BOOST_CHECK((inputs("a,b,label\n\"-$1,200.50\",25%,0\n") == Floats{-1200.5, 0.25}));
  CHECK_CONTAINS(error("a,label\n25%,0\n25,1\n"), "line 3, column 1 ('a'): the cell is not of");
}

BOOST_AUTO_TEST_CASE(a_header_is_told_from_the_rows_below_it) {
  const OptionList last = {{"label-column", "last"}};
  std::string rows;
  std::string hens;
  for (int row = 0; row < 10; ++row) {
    rows += fmt::format("0.{},0.{},0.{},{}\n", row, 9 - row, row % 3, row % 2);
    hens += "0.5,0.25,0.5,hen\n";
  }
  const Floats expected = inputs(rows, last);
  BOOST_CHECK_EQUAL(expected.size(), 30);
  BOOST_CHECK(inputs("1990,2000,2020,grew\n" + rows, last) == expected);
  CHECK_CONTAINS(error("500,600,700,800\n" + rows, last), "line 1 could be a header");
  CHECK_CONTAINS(error("0.3,O.1,0.2,1\n" + rows, last), "--header");
  BOOST_CHECK(inputs("500,600,700,800\n" + rows, {last[0], {"header", "true"}}) == expected);
  BOOST_CHECK_EQUAL(inputs("5,6,7,1\n" + rows, {last[0], {"header", "false"}}).size(), 33);
  BOOST_CHECK_EQUAL(inputs("NA,,?,1\n" + rows, last).size(), 66);

  const std::string decoys = "1,2,target\n3,4,decoy\n5,6,target\n";
  BOOST_CHECK_EQUAL(inputs(decoys, last).size(), 6);
  BOOST_CHECK_EQUAL(inputs("a,b,c,d\n1,2,3,owl\n" + hens, last).size(), 33);

  const std::string words = "red;big;yes\nblue;big;no\nred;small;no\nblue;small;yes\nred;big;no\n";
  BOOST_CHECK_EQUAL(inputs(words, last).size(), 20);
  BOOST_CHECK(inputs("colour;size;sold\n" + words, last) == inputs(words, last));
  BOOST_CHECK(inputs("a;b;label\n" + words + "a;b;label\n" + words) == inputs(words + words, last));
}

BOOST_AUTO_TEST_CASE(the_habits_of_r_are_understood) {
  for (const char* text :
       {"\"\",\"a\",\"b\",\"class\"\n\"1\",1.5,TRUE,\"x\"\n\"2\",NA,FALSE,\"y\"\n",
        "\"\";\"a\";\"b\";\"class\"\n\"1\";1,5;TRUE;\"x\"\n\"2\";NA;FALSE;\"y\"\n",
        "\"a\" \"b\" \"class\"\n\"Fiat 128\" 1.5 TRUE \"x\"\n\"Volvo\" NA FALSE \"y\"\n",
        "a\tb\tclass\n7\t1.5\tTRUE\tx\n3\tNA\tFALSE\ty\n"}) {
    BOOST_CHECK_MESSAGE((inputs(text) == Floats{1.5, 0, 1, 1.5, 1, 0}), text);
  }
}

BOOST_AUTO_TEST_CASE(a_hash_starts_a_sample_only_in_a_column_of_text) {
  BOOST_CHECK((inputs("label,a\n#,1\n# a remark\n+,2\n#,3\n*,4\n") == Floats{1, 2, 3, 4}));
  BOOST_CHECK((inputs("a,label\n1,0\n# 2,1\n#\n3,1\n") == Floats{1, 3}));
}

BOOST_AUTO_TEST_CASE(later_files_follow_the_training_sets_classes_and_columns) {
  const DataInfo training =
      open_dataset(request("A,B,label\n1,2,dog\n3,4,caf\u00E9\n5,6,7\n"))->info();
  BOOST_CHECK((class_names(training.schema) == Names{"7", "caf\u00E9", "dog"}));
  const auto later = [&](const std::string& text, DataUse use) {
    DataRequest next = request(text, {}, use);
    next.classes = training.classes;
    next.schema = training.schema;
    next.input_shape = training.schema[0].shape;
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
                 "lacks the feature 'B'");
}

BOOST_AUTO_TEST_CASE(regression_takes_several_target_columns) {
  DataRequest regression = request("u,a,v\n0.5,1,-2\n1.5,3,4\n", {{"label-column", "v,u"}});
  regression.targets = TargetKind::values;
  const Grain grain = read_all(*open_dataset(regression));
  BOOST_CHECK_EQUAL(shape_text(grain.inputs[1].shape), "2x2");
  BOOST_CHECK((values_of<float>(grain.inputs[1]) == Floats{-2, 0.5, 4, 1.5}));
}

BOOST_AUTO_TEST_SUITE_END()
