#include "session/same_samples.hpp"

#include <algorithm>
#include <atomic>
#include <future>

#include "lockstep/models/registry.hpp"

namespace lockstep {
namespace {

// The inputs in the file's order, whole: a crop would hide some values.
std::unique_ptr<Dataset> open_whole_inputs(const DataRecipe& data, const TrainingPlan& plan) {
  const DataNeeds needs = data_needs(plan.recipe.model, plan.model.assets());
  if (needs.samples == SampleKind::fields) {
    if (!data.crop_size.empty()) {
      refuse("a captured model's fields can only be read at its own shapes");
    }
    Recipe recipe = plan.recipe;
    recipe.data = data;
    // Of named fields, the fingerprint covers the targets only in part too.
    return open_matching_data(recipe, plan.model, plan.data->info().schema, DataUse::evaluation);
  }
  return open_dataset({.recipe = {.path = data.path, .reading = data.reading},
                       .use = DataUse::prediction,
                       .targets = needs.targets,
                       .extra_inputs = needs.extra_inputs,
                       .input_name = needs.input_name,
                       .schema = plan.data->info().schema,
                       .input_dtype = needs.input_dtype});
}

// Compares this rank's share of the samples.
bool has_equal_inputs(World& world, const Dataset& a, const Dataset& b) {
  constexpr int64_t values_at_once = 1 << 20;
  int64_t sample_values = 0;
  for (const Field& field : a.info().schema) {
    sample_values += element_count(field.shape);
  }
  const int64_t rows = ceil_div(values_at_once, sample_values);
  const Range share = even_range(a.info().samples, world.size(), world.rank());
  std::atomic<int64_t> done = 0;
  std::future<bool> is_equal = std::async(std::launch::async, [&] {
    for (; done < share.count; done += rows) {
      const GrainSpan span = {.first = share.first + done,
                              .samples = std::min(rows, share.count - done)};
      if (!std::ranges::equal(a.read(span).inputs, b.read(span).inputs, {}, &Tensor::bytes,
                              &Tensor::bytes)) {
        return false;
      }
    }
    return true;
  });
  world.wait_for_disk(
      [&] { return is_equal.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
      [&] { return done.load(); }, "the comparison of the old and the new data");
  return is_equal.get();
}

}  // namespace

bool is_converted_copy(World& world, const RunRecord& stored, const TrainingPlan& plan) {
  // The comparison would see only the centres of photos that are cropped anywhere.
  if (plan.recipe.data.augmentation.crop == Augmentation::Crop::resized &&
      !plan.data->file_name(0).empty()) {
    return false;
  }
  try {
    std::unique_ptr<Dataset> old_data;
    DataFiles old_files;
    world.together([&] {
      old_data = open_whole_inputs(stored.recipe.data, plan);
      old_files = DataFiles(world, old_data->files());
    });
    old_files.hash(world, stored.data_files);
    world.together([&] {
      if (!old_files.difference_from(stored.data_files).empty() ||
          !has_equal_inputs(world, *old_data, *open_whole_inputs(plan.recipe.data, plan))) {
        refuse("the samples differ");
      }
    });
    return old_files.touched_file(world).empty();
  } catch (const SharedError&) {
    return false;  // also if the old files are gone
  }
}

}  // namespace lockstep
