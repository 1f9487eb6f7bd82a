#include <boost/test/unit_test.hpp>

#include "data/samples.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using Floats = std::vector<float>;
using Labels = std::vector<int32_t>;
using Names = std::vector<std::string>;

namespace {

struct Tables : Files {
  DataInfo info(const std::string& text, const OptionList& options = {}) const {
    return open_dataset(request(text, options))->info();
  }

  Names feature_columns(const std::string& text, const OptionList& options = {}) const {
    Names names;
    const DataInfo found = info(text, options);
    for (const Column& column : found.schema[0].columns) {
      names.push_back(column.name);
    }
    return names;
  }

  std::unique_ptr<Dataset> later(const Schema& schema, const std::string& text,
                                 DataUse use = DataUse::prediction,
                                 const OptionList& options = {}) const {
    DataRequest next = request(text, options, use);
    next.schema = schema;
    return open_dataset(next);
  }

  std::string packed(const std::string& text, const std::string& name) const {
    pack_dataset(request(text, {}, DataUse::packing), scratch.path(name), 1,
                 [](int64_t, int64_t) {});
    return scratch.path(name);
  }
};

Floats features_of(const Dataset& dataset) {
  return values_of<float>(read_all(dataset).inputs[0]);
}

// 30 rows of the column `name`, a measurement and a label.
std::string table_with(const std::string& name, const std::function<std::string(int)>& cell) {
  std::string text = name + ",mass,label\n";
  for (int row = 0; row < 30; ++row) {
    text += fmt::format("{},{}.5,{}\n", cell(row), row % 7, row % 2);
  }
  return text;
}

const std::string harbour = "port,age,label\nCobh,20,0\nOslo,NA,1\n,31,1\nCobh,40,0\n";

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_columns, Tables)

BOOST_AUTO_TEST_CASE(text_becomes_one_hot_and_gaps_are_filled_and_flagged) {
  BOOST_CHECK(
      (inputs(harbour) == Floats{1, 0, 0, 20, 0, 0, 1, 0, 30, 1, 0, 0, 1, 31, 0, 1, 0, 0, 40, 0}));
  CHECK_CONTAINS(info(harbour).summary,
                 "numbers: 'age', categories: 'port' (2), gaps filled and flagged: 'port' 'age'");
  BOOST_CHECK(
      (inputs("a,label\n-99.0,0\n2,1\n", {{"missing-values", "-99"}}) == Floats{2, 1, 2, 0}));
  BOOST_CHECK((inputs("a,label\n3,0\n1.0,1\n1,0\n", {{"category-columns", "a"}}) ==
               Floats{0, 1, 1, 0, 1, 0}));
  BOOST_CHECK((inputs("a,label\nNone,0\nNA,1\nbrick,0\n") == Floats{0, 1, 0, 0, 0, 1, 1, 0, 0}));
}

BOOST_AUTO_TEST_CASE(later_data_is_encoded_as_the_training_data_was) {
  const Schema schema = info(harbour).schema;
  const auto data = later(schema, "Age,port\n,OSLO\n5,Riga\n");
  BOOST_CHECK((features_of(*data) == Floats{0, 1, 0, 30, 1, 0, 0, 0, 5, 0}));
  BOOST_CHECK(data->info().schema[0].columns == schema[0].columns);
  CHECK_CONTAINS(data->info().summary, "1 cell of 'port' in no trained category (such as 'Riga')");
  BOOST_CHECK((features_of(*later(info("a,b,label\n1,1,0\n2.5,1,1\n").schema, "a,b\n,7\n")) ==
               Floats{1.75, 7}));
  const std::string recoded = table_with("port,age", [](int) { return "IE,3"; });
  CHECK_CONTAINS(error_of([&] { later(schema, recoded); }), "nearly all of column 'port'");
}

BOOST_AUTO_TEST_CASE(numbers_among_categories_keep_their_spelling) {
  const Schema schema = info("v,label\n1.1,0\n1.10,1\nbeta,0\nbeta,1\nrc,0\n").schema;
  BOOST_CHECK((schema[0].columns[0].categories == Names{"1.1", "1.10", "beta", "rc"}));
  BOOST_CHECK((features_of(*later(schema, "v\n1.10\n")) == Floats{0, 1, 0, 0}));
}

BOOST_AUTO_TEST_CASE(identifiers_are_left_out_and_doubtful_columns_refused) {
  const auto counter = [](int row) { return std::to_string(row + 1); };
  const auto scattered = [](int row) { return std::to_string(1000 + row * 37 % 101); };
  const auto repeated = [](int row) { return std::to_string(row % 5); };
  const auto person = [](int row) { return fmt::format("Person {}", row); };
  const auto ticket = [](int row) {
    return fmt::format("{}{}", row % 3 == 0 ? "PC " : "", 700 + row);
  };
  for (const std::string& text :
       {table_with("No.", counter), table_with("CustomerID", scattered), table_with("who", person),
        table_with("ticket", ticket), table_with("blank", [](int) { return ""; }),
        table_with("essay", [](int) { return std::string(2000, 'x'); })}) {
    BOOST_CHECK(feature_columns(text) == Names{"mass"});
    CHECK_CONTAINS(info(text).summary, "left out as");
  }
  BOOST_CHECK_EQUAL(feature_columns(table_with("acid", scattered)).size(), 2);
  BOOST_CHECK_EQUAL(feature_columns(table_with("id", counter), {{"keep-columns", "id"}}).size(), 2);
  CHECK_CONTAINS(error(table_with("day", counter)), "--keep-columns 'day'");
  CHECK_CONTAINS(error(table_with("shop_id", repeated)), "--category-columns 'shop_id'");
  CHECK_CONTAINS(error(table_with("load", [](int row) { return fmt::format("{} kg", row); })),
                 "neither plain numbers nor dates");
  CHECK_CONTAINS(error(table_with("on", [](int row) { return fmt::format("01/{:02}/2024", row); })),
                 "neither plain numbers nor dates");
  CHECK_CONTAINS(error(table_with("who", person) + "Total,99,15\n"), "line 32: the last row");

  DataRequest embedding = request(table_with("user_id", scattered), {{"ignore-columns", "mass"}});
  embedding.input_dtype = DType::i32;
  BOOST_CHECK_EQUAL(open_dataset(embedding)->info().schema[0].columns[0].name, "user_id");
}

BOOST_AUTO_TEST_CASE(dates_are_years_since_2000) {
  const Floats years =
      inputs("on,label\n2000-01-01,0\n2000-01-01T02:00:00+02:00,0\n2010/07/02 12:00,1\n");
  BOOST_CHECK_EQUAL(years[0], 0);
  BOOST_CHECK_EQUAL(years[1], 0);
  BOOST_CHECK_CLOSE(years[2], 3835.5 / 365.2425, 1e-4);
}

BOOST_AUTO_TEST_CASE(the_spellings_of_a_class_are_one_class) {
  const std::string text =
      "a,label\n1,Cr\u00E8me  fra\u00EEche\n2,>9K.\n3,cre\u0300me frai\u0302che\n4,>9K\n5,>9K\n";
  BOOST_CHECK((class_names(info(text).schema) == Names{">9K", "Cr\u00E8me  fra\u00EEche"}));
  BOOST_CHECK((values_of<int32_t>(read_all(*open_dataset(request(text))).inputs[1]) ==
               Labels{1, 0, 1, 0, 0}));
  BOOST_CHECK_EQUAL(info("a,label\n1,Co\n2,CO\n", {{"category-columns", "label"}}).classes, 2);
  BOOST_CHECK((class_names(info("a,label\n1,True\n2,False\n").schema) == Names{"False", "True"}));
}

BOOST_AUTO_TEST_CASE(rows_without_a_target_are_left_out) {
  const std::string text = "a,label\n1,0\n,NA\n3,1\n4,\n";
  BOOST_CHECK((inputs(text) == Floats{1, 3}));
  CHECK_CONTAINS(info(text).summary, "2 rows without a target left out");
  BOOST_CHECK_EQUAL(later(info(text).schema, text)->info().samples, 4);
  const std::string continents = "a,label\n1,EU\n2,NA\n3,AS\n";
  CHECK_CONTAINS(error(continents), "line 3: the label 'NA' could be missing or a class");
  BOOST_CHECK_EQUAL(info(continents, {{"missing-values", "NA"}}).samples, 2);
  BOOST_CHECK_EQUAL(info(continents, {{"category-columns", "label"}}).classes, 3);
}

BOOST_AUTO_TEST_CASE(columns_and_targets_are_found_by_their_trained_names) {
  const OptionList last = {{"label-column", "last"}};
  const Schema schema = info("v,V,won\n1,2,0\n3,4,1\n", last).schema;
  const Grain grain =
      read_all(*later(schema, "won,V,v,heat\n1,6,5,0\n", DataUse::evaluation, last));
  BOOST_CHECK((values_of<float>(grain.inputs[0]) == Floats{5, 6}));
  BOOST_CHECK(values_of<int32_t>(grain.inputs[1]) == Labels{1});
  CHECK_CONTAINS(error_of([&] { later(schema, "v,V,heat\n1,2,0\n", DataUse::evaluation, last); }),
                 "lacks the targets 'won'");
}

BOOST_AUTO_TEST_CASE(a_migrated_schema_keeps_the_features_that_it_had) {
  const std::string text = "Row_ID,a,label\n1,5,0\n2,6,1\n3,7,1\n";
  for (const std::vector<Column>& columns : {std::vector<Column>{{"row id"}, {"a"}}, {}}) {
    const Schema schema = {{.name = samples_field, .shape = {2}, .columns = columns}};
    const auto data = later(schema, text, DataUse::training);
    BOOST_CHECK((features_of(*data) == Floats{1, 5, 2, 6, 3, 7}));
    BOOST_CHECK(data->info().schema[0].columns == columns);
    CHECK_CONTAINS(error_of([&] { later(schema, text + "4,,0\n", DataUse::training); }),
                   "line 5, column 2 ('a'): the value is missing");
  }
}

BOOST_AUTO_TEST_CASE(a_packed_table_is_encoded_again_by_name) {
  const Schema schema = info(harbour).schema;
  DataRequest next = request_for({{"data", packed("age,port,label\n8,Oslo,0\n,Oslo,1\n", "a.h5")}},
                                 DataUse::evaluation);
  next.schema = schema;
  BOOST_CHECK((features_of(*open_dataset(next)) == Floats{0, 1, 0, 8, 0, 0, 1, 0, 30, 1}));

  DataRequest ids = request_for({{"data", packed("a,label\n16777217,0\n", "b.h5")}});
  ids.input_dtype = DType::i32;
  BOOST_CHECK(values_of<int32_t>(read_all(*open_dataset(ids)).inputs[0]) == Labels{16'777'217});
}

BOOST_AUTO_TEST_CASE(a_set_reads_the_same_however_it_is_split_ordered_and_packed) {
  RandomSequence random(14);
  const auto pick = [&](const Names& choices) {
    return choices[random.below(std::ssize(choices))];
  };
  for (int trial = 0; trial < 30; ++trial) {
    std::string whole = "town,rain,label\n";
    Names paths;
    for (int file = 0; file < 3; ++file) {
      const bool is_reversed = random.below(2) == 1;
      std::string text = is_reversed ? "label,Rain,town\n" : "town,rain,label\n";
      for (int row = 0; row < 3; ++row) {
        const std::string town = row == 0 ? "Bern" : pick({"Bern", "Graz", "Lund", ""});
        const std::string rain = row == 0 ? "0.1" : pick({"0.7", "12", "NA"});
        const std::string label = pick({"dry", "wet"});
        whole += fmt::format("{},{},{}\n", town, rain, label);
        text +=
            fmt::format("{},{},{}\n", is_reversed ? label : town, rain, is_reversed ? town : label);
      }
      const std::string name = fmt::format("{}-{}", trial, file);
      paths.push_back(random.below(2) == 1 ? packed(text, name)
                                           : write_file(scratch.path(name), text));
    }
    const auto split =
        open_dataset(request_for({{"data", paths[0] + "," + paths[1] + "," + paths[2]}}));
    const auto joined = open_dataset(request(whole));
    if (split->info().schema[0].columns[0].name == "town") {
      BOOST_CHECK_EQUAL(split->fingerprint(), joined->fingerprint());
    }
    DataRequest next = request_for({{"data", paths[0] + "," + paths[1] + "," + paths[2]}});
    next.schema = joined->info().schema;
    BOOST_CHECK_EQUAL(open_dataset(next)->fingerprint(), joined->fingerprint());
  }
}

BOOST_AUTO_TEST_SUITE_END()
