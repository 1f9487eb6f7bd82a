// A captured model of x and y on the data of the built-in models: their grains, in its types.

#include <algorithm>
#include <filesystem>

#include "data/augment/value_augmentation.hpp"
#include "data/axes.hpp"
#include "data/dataset_kinds.hpp"
#include "data/fields/field_datasets.hpp"
#include "data/fields/field_matching.hpp"
#include "data/fields/field_transforms.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

bool takes_class_labels(const Field& y) {
  return !is_float(y.dtype) && element_count(y.shape) == 1;
}

// A folder of classes has only labels, so a model that takes a row of floats gets them one-hot.
bool takes_one_hot_rows(const DataRequest& request) {
  const Field& y = request.fields.back();
  if (y.name != targets_field || !is_float(y.dtype) || y.shape.size() != 1 || y.shape[0] < 2) {
    return false;
  }
  std::error_code unreadable;
  const Location first = locate(request.recipe.path).at(0);
  return !class_names(request.schema).empty() ||
         (first.targets_path.empty() && std::filesystem::is_directory(first.path, unreadable));
}

Tensor one_hot_rows(std::span<const int32_t> labels, int64_t classes) {
  Tensor rows = Tensor::zeros(DType::f32, {std::ssize(labels), classes});
  for (size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] >= 0) {
      rows.as<float>()[i * classes + labels[i]] = 1;
    }
  }
  return rows;
}

DataRequest request_for_arrays(const DataRequest& stated) {
  DataRequest request = stated;
  const Field& x = stated.fields[0];
  request.samples = SampleKind::arrays;
  request.fields.clear();
  request.recipe.augmentation = stated.recipe.augmentation.only_moves();
  request.input_shape = x.shape.empty() ? Shape{1} : x.shape;
  request.input_dtype = is_float(x.dtype) || x.dtype == DType::u8 ? x.dtype : DType::i32;
  request.reads_targets = fields_to_read(stated).size() == 2;
  if (request.reads_targets) {
    const Field& y = stated.fields[1];
    request.targets = takes_class_labels(y) ? TargetKind::classes : TargetKind::values;
    request.integer_targets = !is_float(y.dtype);
    if (takes_one_hot_rows(stated)) {
      request.targets = TargetKind::classes;
      request.classes = y.shape[0];
    }
    // The model's prediction may read y too.
    request.use = stated.use == DataUse::prediction ? DataUse::evaluation : stated.use;
  }
  if (!stated.recipe.augment_fields.empty()) {
    const Names augmented = augmented_fields(stated);
    if (augmented[0] != samples_field) {
      refuse("--augment-fields must begin with x for {}, which is read as for a built-in model",
             stated.recipe.path);
    }
    request.recipe.fixed_targets = augmented.size() == 1;
    request.recipe.augment_fields.clear();
  }
  return request;
}

// The number of classes is hidden in the graph, so the training data's stands in for it.
void check_has_all_classes(const Field& y, const DataRequest& request) {
  const Field* trained = find_field(request.schema, targets_field);
  if (trained == nullptr || !trained->classes.empty() || y.classes.empty()) {
    return;
  }
  if (const auto classes = static_cast<int64_t>(trained->high) + 1;
      classes != std::ssize(y.classes)) {
    refuse(
        "{} has {} ({}), but the model was trained on {} that have only numbers; give it all of "
        "them, or labels that are numbers",
        request.recipe.path, counted(std::ssize(y.classes), "class"), name_list(y.classes),
        classes);
  }
}

class ArrayAdapter final : public ForwardingDataset {
 public:
  explicit ArrayAdapter(const DataRequest& request)
      : ForwardingDataset(open_dataset(request_for_arrays(request))),
        wanted_(fields_to_read(request)) {
    if (wanted_.size() == 2 && takes_one_hot_rows(request)) {
      info_.schema[1].low = 0;
      info_.schema[1].high = 1;
    } else if (wanted_.size() == 2) {
      const Field& y = info_.schema[1];
      if (!equal_when_squeezed(y.shape, wanted_[1].shape)) {
        refuse(
            "{} has targets of shape {}, but the model was exported for {}; call "
            "lockstep.export() with targets from this data",
            request.recipe.path, shape_text(y.shape), shape_text(wanted_[1].shape));
      }
      check_has_all_classes(y, request);
    }
    for (size_t i = 0; i < wanted_.size(); ++i) {
      info_.schema[i].dtype = wanted_[i].dtype;
      info_.schema[i].shape = wanted_[i].shape;
    }
    info_.assets[array_rules_asset] = "true";
  }

  Grain read(const GrainSpan& span) const override { return adapted(inner_->read(span)); }
  Grain read_bytes(const GrainSpan& span) const override {
    return adapted(inner_->read_bytes(span));
  }

 private:
  Grain adapted(Grain grain) const {
    for (size_t i = 0; i < wanted_.size(); ++i) {
      Tensor& tensor = grain.inputs[i];
      tensor.shape = batched(grain.span.samples, wanted_[i].shape);
      if (!is_float(wanted_[i].dtype)) {
        tensor.bytes = converted_integers(i, tensor.as<int32_t>(), grain.span);
        tensor.dtype = wanted_[i].dtype;
      } else if (i == 1 && tensor.dtype == DType::i32) {
        tensor = one_hot_rows(tensor.as<int32_t>(), wanted_[i].shape[0]);
      }
    }
    return grain;
  }

  std::vector<std::byte> converted_integers(size_t field, std::span<const int32_t> given,
                                            const GrainSpan& span) const {
    const Field& wanted = wanted_[field];
    std::vector<int64_t> values(given.begin(), given.end());
    // A void class label was read as -1, but the model's loss knows it by its stored value.
    if (const std::optional<int64_t>& label = info_.schema[field].void_label;
        label && takes_class_labels(wanted)) {
      std::ranges::replace(values, -1, *label);
    }
    const auto [lowest, highest] = integer_limits(wanted.stored_dtype.value());
    for (size_t at = 0; at < values.size(); ++at) {
      if (values[at] < lowest || values[at] > highest) {
        refuse("{}: {} is {}, but the model was exported with {} for it; export it with int64",
               places(span)[at / element_count(wanted.shape)], wanted.name, values[at],
               dtype_name(*wanted.stored_dtype));
      }
    }
    return integers_as(wanted.dtype, values);
  }

  Schema wanted_;
};

}  // namespace

std::unique_ptr<Dataset> open_array_adapter(const DataRequest& request) {
  Names augmented = request.recipe.augment_fields;
  if (augmented.empty()) {
    augmented =
        request.recipe.fixed_targets ? Names{samples_field} : Names{samples_field, targets_field};
  }
  return with_value_augmentation(std::make_unique<ArrayAdapter>(request), augmented, request);
}

}  // namespace lockstep::data
