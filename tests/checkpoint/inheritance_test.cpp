// --init-from: what a new run takes from earlier weights, and what it refuses.

#include <algorithm>
#include <boost/test/unit_test.hpp>

#include "checkpoint/saved_weights.hpp"
#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/session/session.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

struct Donor {
  Scratch scratch;
  World world;
  std::string weights = scratch.path("model.safetensors");

  // `options` is "name=value name=value".
  Recipe recipe_with(const std::string& options, const std::string& data) const {
    Recipe recipe = {.data = {.path = data}, .batch = 1};
    for (const std::string& option : split(trimmed(options), ' ')) {
      const size_t sign = option.find('=');
      recipe_setting(recipe, option.substr(0, sign)).parse(option.substr(sign + 1));
    }
    return recipe;
  }

  void export_run(const std::string& table, const std::string& options = "") const {
    Recipe recipe =
        recipe_with("hidden=2 " + options, write_file(scratch.path("donor.csv"), table));
    complete_recipe(recipe, {});
    const TrainingPlan plan = open_plan(recipe);
    const ModelState state = plan.model.initial_state();
    std::vector<NamedTensor> tensors;
    for (const LazyTensor& tensor : name_weights(plan.model.spec(), state)) {
      tensors.push_back({tensor.name.substr(model_prefix.size()), tensor.load()});
    }
    write_safetensors(weights, views_of(tensors), weight_notes(new_record(plan, "")));
  }

  TrainingPlan tune(const std::string& table, const std::string& options = "") {
    Recipe recipe = recipe_with(options, write_file(scratch.path("new.csv"), table));
    recipe.model.init_from = weights;
    const Inheritance inherited = inherit_from_weights(world, recipe);
    complete_recipe(recipe, {});
    TrainingPlan plan = open_plan(recipe, inherited);
    check_inherited_schema(inherited.schema, plan.data->info().schema, recipe);
    first_weights(plan.model, plan.recipe);
    return plan;
  }

  std::string refusal(const std::string& table, const std::string& options = "") {
    return error_of([&] { tune(table, options); });
  }

  // The first row's label, as the model gets it.
  int32_t first_label(const std::string& table, const std::string& options = "") {
    const TrainingPlan plan = tune(table, "shuffle=false " + options);
    return plan.data->read({.samples = 1}).inputs.back().as<int32_t>()[0];
  }

  // For another program's weights, with these files beside them.
  Inheritance inherit_from_files(const std::map<std::string, std::string>& files, Recipe& recipe) {
    write_safetensors(weights, {}, {});
    for (const auto& [name, content] : files) {
      write_file(scratch.path(name), content);
    }
    recipe.model.init_from = weights;
    return inherit_from_weights(world, recipe);
  }

  std::string files_refusal(const std::map<std::string, std::string>& files,
                            const std::string& options) {
    Recipe recipe = recipe_with(options, "");
    return error_of([&] { inherit_from_files(files, recipe); });
  }
};

const std::string trees = "u,v,label\n.5,.1,ash\n.2,.7,elm\n.9,.3,oak\n";
const std::string from_zero = "u,v,label\n.5,.1,1\n.2,.7,0\n.9,.3,2\n";
const std::string from_one = "u,v,label\n.5,.1,2\n.2,.7,1\n.9,.3,3\n";
const std::string small_gpt2 = R"({"model_type": "gpt2", "n_head": 2, "vocab_size": 300})";

// With the one merge "a b", whose result has the number `merged`.
std::string tokenizer_json(int merged, const std::string& splitter) {
  return fmt::format(
      R"({{"pre_tokenizer": {}, "model": {{"type": "BPE", "merges": [["a", "b"]],
          "vocab": {{"!": 0, "a": 1, "b": 2, "ab": {}}}}}}})",
      splitter, merged);
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(inheritance, Donor)

BOOST_AUTO_TEST_CASE(columns_in_any_order_and_fewer_classes_keep_their_places) {
  export_run("a,b,c,d,label\n.5,.1,.4,.8,ash\n.2,.7,.6,.1,elm\n.9,.3,.2,.4,oak\n");
  const std::vector<std::string> classes = {"ash", "elm", "oak"};
  RandomSequence random(random_key(1, "columns"), 0);
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t label = random.below(3);
    std::vector<std::pair<std::string, std::string>> columns = {
        {"a", "1.5"}, {"b", "2.5"},   {"c", "3.5"},
        {"d", "4.5"}, {"new", "9.5"}, {"label", classes[label]}};
    std::vector<std::string> names;
    std::vector<std::string> cells;
    while (!columns.empty()) {
      const auto column = columns.begin() + random.below(std::ssize(columns));
      names.push_back(column->first);
      cells.push_back(column->second);
      columns.erase(column);
    }
    const TrainingPlan plan = tune(join(names, ",") + "\n" + join(cells, ",") + "\n");
    const Grain grain = plan.data->read({.samples = 1});
    BOOST_CHECK(
        std::ranges::equal(grain.inputs[0].as<float>(), std::vector{1.5F, 2.5F, 3.5F, 4.5F}));
    BOOST_CHECK_EQUAL(grain.inputs[1].as<int32_t>()[0], label);
    BOOST_CHECK(class_names(plan.data->info().schema) == classes);
  }
}

BOOST_AUTO_TEST_CASE(other_classes_need_a_new_head_which_keeps_the_columns) {
  export_run(trees);
  const std::string others = "v,u,label\n.5,.1,elm\n.2,.7,oak\n.9,.3,yew\n";
  CHECK_CONTAINS(refusal(others), "--replace-head");
  const Schema schema = tune(others, "replace-head=true").data->info().schema;
  BOOST_CHECK_EQUAL(join(class_names(schema), " "), "elm oak yew");
  BOOST_CHECK_EQUAL(schema[0].columns[0].name, "u");
}

BOOST_AUTO_TEST_CASE(names_and_numbers_match_only_on_request) {
  export_run(trees);
  CHECK_CONTAINS(refusal(from_zero), "give --classes 3");
  BOOST_CHECK_EQUAL(first_label(from_zero, "classes=3"), 1);
  export_run(from_zero);
  CHECK_CONTAINS(refusal(trees), "have only numbers");
  BOOST_CHECK_EQUAL(first_label(trees, "classes=3"), 0);
  const std::string fewer = "u,v,label\n.5,.1,1\n.2,.7,0\n";
  CHECK_CONTAINS(refusal(fewer), "or --classes 3");
  BOOST_CHECK_EQUAL(first_label(fewer, "classes=3"), 1);
}

BOOST_AUTO_TEST_CASE(a_label_offset_is_not_lost) {
  export_run(from_one, "label-offset=1");
  const std::string one_and_two = "u,v,label\n.5,.1,2\n.2,.7,1\n";  // looks like 3 classes from 0
  for (const char* options : {"", "classes=3"}) {
    CHECK_CONTAINS(refusal(one_and_two, options), "give --label-offset 1");
  }
  BOOST_CHECK_EQUAL(first_label(from_one, "label-offset=1"), 1);
  CHECK_CONTAINS(refusal(from_zero), "--classes");
  BOOST_CHECK_EQUAL(first_label(from_zero, "classes=3"), 1);
}

BOOST_AUTO_TEST_CASE(values_do_not_turn_into_classes) {
  export_run("u,v,p,q,r\n.5,.1,.2,.3,.4\n.2,.7,.1,.9,.6\n", "loss=mse label-column=p,q,r");
  CHECK_CONTAINS(refusal(trees), "give --loss mse");
  BOOST_CHECK_EQUAL(first_label(trees, "replace-head=true"), 0);
}

BOOST_AUTO_TEST_CASE(targets_in_another_order_and_other_shapes_are_refused) {
  const Recipe recipe = recipe_with("hidden=2", "new.h5");
  const auto refusal_of = [&](const Field& trained, const Field& found) {
    return error_of([&] { check_inherited_schema({trained}, {found}, recipe); });
  };
  const auto targets = [](const char* first, const char* second) {
    return Field{.name = "y", .role = Role::target, .columns = {{first}, {second}}};
  };
  CHECK_CONTAINS(refusal_of(targets("p", "q"), targets("q", "p")), "in order as --label-column");
  BOOST_CHECK_EQUAL(refusal_of(targets("p 1", "q"), targets("P_1", "q")), "(no error)");
  const Field image = {.name = "x", .shape = {1, 4, 6}};
  CHECK_CONTAINS(refusal_of(image, {.name = "x", .shape = {1, 6, 4}}), "--data-layout");
  BOOST_CHECK_EQUAL(refusal_of(image, {.name = "x", .shape = {24}}), "(no error)");
}

BOOST_AUTO_TEST_CASE(normalisation_is_inherited_unless_it_is_stated) {
  export_run(trees, "mean=0.5 std=2");
  const auto first_value = [&](const std::string& options) {
    return tune("u,v,label\n4.5,1.5,elm\n", options)
        .data->read({.samples = 1})
        .inputs[0]
        .as<float>()[0];
  };
  BOOST_CHECK_EQUAL(first_value(""), 2);
  BOOST_CHECK_EQUAL(first_value("mean=0 std=1"), 4.5);
  CHECK_CONTAINS(refusal(trees, "divide-by=10"), "give --mean 0.5 --std 2");
}

BOOST_AUTO_TEST_CASE(an_export_ignores_the_config_of_other_weights) {
  export_run(trees);
  write_file(scratch.path("config.json"), small_gpt2);
  BOOST_CHECK_EQUAL(first_label(trees), 0);
}

BOOST_AUTO_TEST_CASE(exports_of_earlier_releases_give_their_options_and_damaged_ones_are_refused) {
  Recipe recipe = recipe_with("model=gpt init-from=" + weights, "");
  write_safetensors(weights, {}, {{"lockstep.heads", "3"}});
  inherit_from_weights(world, recipe);
  BOOST_CHECK_EQUAL(recipe.model.text.heads, 3);
  for (const char* key : {"lockstep.heads", "lockstep.schema", "lockstep.tokenizer-kind"}) {
    write_safetensors(weights, {}, {{key, "[]"}});
    CHECK_CONTAINS(error_of([&] { inherit_from_weights(world, recipe); }), "is damaged");
  }
}

BOOST_AUTO_TEST_CASE(a_gpt2_config_gives_the_sizes) {
  Recipe recipe = recipe_with("model=gpt context=5", "");
  const Inheritance inherited = inherit_from_files(
      {{"config.json", R"({"model_type": "gpt2", "n_layer": 3, "n_head": 5, "n_embd": 20,
          "n_inner": 7, "n_positions": 9, "vocab_size": 11, "layer_norm_epsilon": 1e-05})"}},
      recipe);
  const TextRecipe& text = recipe.model.text;
  BOOST_CHECK((std::vector{text.layers, text.heads, text.width, text.feed_forward, text.context,
                           text.vocabulary} == std::vector<int64_t>{3, 5, 20, 7, 5, 11}));
  BOOST_CHECK_EQUAL(inherited.assets.at(tokenizer_kind_asset), "ids");
  CHECK_CONTAINS(files_refusal({}, "model=gpt heads=4"), "give --heads 5");
  CHECK_CONTAINS(files_refusal({}, "model=gpt context=10"), "only 9 positions");
  CHECK_CONTAINS(files_refusal({}, "model=transformer"), "give --model gpt");
}

BOOST_AUTO_TEST_CASE(a_gpt2_config_that_computes_something_else_is_refused) {
  const std::map<std::string, std::string> settings = {
      {"activation_function", R"("gelu")"}, {"layer_norm_epsilon", "1e-6"},
      {"scale_attn_weights", "false"},      {"scale_attn_by_inverse_layer_idx", "true"},
      {"tie_word_embeddings", "false"},     {"add_cross_attention", "true"},
      {"model_type", R"("gpt_bigcode")"},   {"n_layer", R"("many")"}};
  for (const auto& [key, value] : settings) {
    const std::string config = fmt::format(R"({{"n_head": 2, "{}": {}}})", key, value);
    CHECK_CONTAINS(files_refusal({{"config.json", config}}, "model=gpt"), key);
  }
  CHECK_CONTAINS(files_refusal({{"config.json", "{"}}, "model=gpt"), "no JSON object");
  CHECK_CONTAINS(files_refusal({{"config.json", std::string(9999, '[')}}, "model=gpt"), "nested");
  BOOST_CHECK_EQUAL(files_refusal({{"config.json", R"({"lr": 1})"}}, "model=gpt"), "(no error)");
}

BOOST_AUTO_TEST_CASE(the_folders_tokenizer_is_taken_or_refused) {
  const std::string bytes = R"({"type": "ByteLevel", "add_prefix_space": false})";
  Recipe recipe = recipe_with("model=gpt", "");
  const Inheritance inherited = inherit_from_files(
      {{"config.json", small_gpt2}, {"tokenizer.json", tokenizer_json(256, bytes)}}, recipe);
  BOOST_CHECK(open_tokenizer(inherited.assets)->encode("ab") == Tokens{256});

  const std::string named = "model=gpt tokenizer=" + scratch.path("named.txt");
  BOOST_CHECK_EQUAL(files_refusal({{"named.txt", "#version: 0.2\na b\n"}}, named), "(no error)");
  CHECK_CONTAINS(files_refusal({{"named.txt", "b a\n"}}, named), "is not the one");
  for (const std::string& other :
       {tokenizer_json(257, bytes), tokenizer_json(256, "null"),
        tokenizer_json(256, R"({"type": "ByteLevel", "add_prefix_space": true})")}) {
    CHECK_CONTAINS(files_refusal({{"tokenizer.json", other}}, "model=gpt"), "--tokens ids");
    BOOST_CHECK_EQUAL(files_refusal({}, "model=gpt tokens=ids"), "(no error)");
  }
}

BOOST_AUTO_TEST_CASE(a_timm_config_gives_the_normalisation_of_its_own_architecture) {
  const auto config = [](const std::string& keys) {
    return std::map<std::string, std::string>{
        {"config.json",
         R"({"pretrained_cfg": {"mean": [0.5, 0.25, 0], "std": [2]}, )" + keys + "}"}};
  };
  const std::string plain = R"("architecture": "resnet18")";
  Recipe recipe = recipe_with("model=resnet18", "");
  const Inheritance inherited =
      inherit_from_files(config(plain + R"(, "label_names": ["elm", "ash"])"), recipe);
  BOOST_CHECK((recipe.data.mean == std::vector{0.5, 0.25, 0.0}));
  BOOST_CHECK(recipe.data.deviation == std::vector{2.0});
  BOOST_CHECK_EQUAL(join(class_names(inherited.schema), " "), "elm ash");
  CHECK_CONTAINS(files_refusal({}, "model=resnet18 divide-by=1"), "--mean 0 --std 1");
  const std::map<std::string, std::string> others = {
      {R"("architecture": "resnet50")", "give --model resnet50"},
      {R"("architecture": "resnetblur18")", "resnetblur18"},
      {plain + R"(, "global_pool": "max")", "global_pool"},
      {plain + R"(, "model_args": {"output_stride": 8})", "output_stride"},
      {plain + R"(, "label_names": [1])", "is damaged"},
      {R"("model_type": "resnet")", "take timm's"}};
  for (const auto& [keys, cause] : others) {
    CHECK_CONTAINS(files_refusal(config(keys), "model=resnet18"), cause);
  }
}

BOOST_AUTO_TEST_SUITE_END()
