#include "data/readers/named_arrays.hpp"

#include <boost/test/unit_test.hpp>

#include "data/samples.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/text.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

// Later data for a model that was trained on these two arrays.
DataRequest trained_on(const std::string& x, const std::string& y) {
  return {.use = DataUse::evaluation,
          .schema = {{.name = samples_field, .array = x, .stored_dtype = DType::f32},
                     {.name = targets_field, .role = Role::target, .array = y}}};
}

// The arrays that are opened, then the notes; or the refusal.
std::string chosen(const std::string& names, const DataRequest& request = {},
                   const std::string& named = "") {
  data::ArrayEntries entries;
  for (const std::string& name : split(names, ' ')) {
    entries.push_back({name});
  }
  const auto byte = std::make_shared<data::SpooledFile>("f");
  byte->append(std::vector<std::byte>(1));
  data::Names opened;
  try {
    const data::FileContents contents =
        data::choose_arrays({"f", named}, entries, request, [&](const std::string& name, Role) {
          opened.push_back(name);
          return data::raw_array({name, DType::u8, {1}}, byte, 0);
        });
    return join(opened, " ") + "; " + contents.missing_targets + join(contents.notes, ", ");
  } catch (const Error& error) {
    return error.what();
  }
}

void check_opens(const std::string& outcome, const std::string& arrays) {
  BOOST_CHECK_EQUAL(outcome.substr(0, outcome.find(';')), arrays);
}

}  // namespace

BOOST_AUTO_TEST_SUITE(named_arrays)

BOOST_AUTO_TEST_CASE(an_unused_array_that_could_matter_is_refused_unless_it_is_ignored) {
  for (const std::string name : {"w", "class_weights", "lossMask", "is_test", "train_idx", "fold",
                                 "valid", "lengths", "meta/split"}) {
    CHECK_CONTAINS(chosen("x y " + name), "--ignore-arrays " + name);
    CHECK_CONTAINS(chosen("x y " + name, request_for({{"ignore-arrays", name}})),
                   "x y; unused: '" + name);
    check_opens(chosen("x y " + name, {.use = DataUse::prediction}), "x");
    check_opens(chosen("x y " + name, {.schema = {{.name = samples_field}}}), "x y");
  }
  CHECK_CONTAINS(chosen("x y ids x_valid"), "unused: 'ids', 'x_valid'");
  check_opens(chosen("x_train y_train x_test y_test w_test", {}, "x_train"), "x_train y_train");
  CHECK_CONTAINS(chosen("x_train y_train w_train"), "'w_train'");
  check_opens(chosen("a/x a/y b/x b/y b/mask", {}, "a/x"), "a/x a/y");
  check_opens(chosen("images masks", request_for({{"y-name", "masks"}})), "images masks");
}

BOOST_AUTO_TEST_CASE(later_data_is_read_from_the_arrays_of_training) {
  const DataRequest request = trained_on("smoothed", "grade");
  check_opens(chosen("x y smoothed grade", request), "smoothed grade");
  check_opens(chosen("x y smoothed grade", request, "x"), "x grade");
  CHECK_CONTAINS(chosen("x y grade", request), "no array 'smoothed'");
  CHECK_CONTAINS(chosen("smoothed y", request), "no array 'grade'");
  check_opens(chosen("x y", trained_on("images", "labels")), "x y");
}

BOOST_AUTO_TEST_CASE(each_split_has_its_own_targets) {
  const std::string keras = "x_train y_train x_test y_test";
  DataRequest request = trained_on("x_train", "y_train");
  for (const bool has_options : {false, true}) {
    request.recipe.reading.x_name = has_options ? "x_train" : "";
    request.recipe.reading.y_name = has_options ? "y_train" : "";
    CHECK_CONTAINS(chosen(keras, request), "as f:x_test or f:x_train");
    check_opens(chosen(keras, request, "x_test"), "x_test y_test");
    check_opens(chosen(keras, request, "x_train"), "x_train y_train");
    check_opens(chosen("x_test y_test", request), "x_test y_test");
    CHECK_CONTAINS(chosen("x_train y_train x_test", request, "x_test"), "holds the targets");
  }
  check_opens(chosen("a/x a/age b/x b/age", trained_on("a/x", "a/age"), "b/x"), "b/x b/age");
  check_opens(chosen("x y x_val y_val", trained_on("x", "y"), "x_val"), "x_val y_val");
  CHECK_CONTAINS(chosen("x y x_val", trained_on("x", "y"), "x_val"), "holds the targets");
  CHECK_CONTAINS(chosen("x y x_val", {}, "x_val"), "holds the targets");
}

BOOST_AUTO_TEST_CASE(a_model_with_several_inputs_names_its_arrays) {
  const DataRequest request = {.extra_inputs = {{.name = "features"}}, .input_name = "scan"};
  check_opens(chosen("features scan data y", request), "scan features y");
  check_opens(chosen("features image y", request), "image features y");
  check_opens(chosen("features features_test x_test y_test", request, "x_test"),
              "x_test features_test y_test");
}

BOOST_AUTO_TEST_SUITE_END()
