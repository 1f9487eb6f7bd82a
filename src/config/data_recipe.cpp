#include "lockstep/config/data_recipe.hpp"

#include <algorithm>
#include <set>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// "224" or "192x256".
Setting size_setting(const std::string& name, Shape& field, const std::string& help) {
  Setting setting = shape_setting(name, field, help);
  setting.value_name = "HxW";
  setting.parse = [name, &field, parse_shape = setting.parse](const std::string& text) {
    parse_shape(text);
    if (field.size() > 2 || std::max(field.front(), field.back()) > 8192) {
      refuse("--{} is '{}', but must be a size such as 224 or 192x256, up to 8192", name, text);
    }
    field = {field.front(), field.back()};
  };
  return setting;
}

Setting axes_setting(std::string& field) {
  const auto parse = [&field](const std::string& text) {
    field = lower_case(trimmed(text));
    const std::set<char> letters(field.begin(), field.end());
    if (!letters.contains('n') || letters.size() != field.size() ||
        field.find_first_not_of("ncdhwf") != std::string::npos) {
      refuse(
          "--data-layout is '{}', but must name each axis once, as in nchw or nhwc: n for samples, "
          "c channels, d depth, h height, w width, f features",
          text);
    }
  };
  return {"data-layout", "AXES", "the axes of the stored array, such as nchw, nhwc, hwcn or fn",
          parse, [&field] { return field; }};
}

Setting channels_setting(int64_t& field) {
  Setting setting = integer_setting("channels", field, {1, 3}, "image folders: grey or colour");
  setting.value_name = "1|3";
  setting.parse = [&field](const std::string& text) {
    field = parse_choice("channels", text, {"1", "3"}) == 0 ? 1 : 3;
  };
  return setting;
}

std::vector<Setting> reading_settings(ReadingOptions& options) {
  return {
      text_setting("x-name", "NAME", options.x_name, "HDF5, .npz: the array of samples"),
      text_setting("y-name", "NAME", options.y_name, "HDF5, .npz: the array of targets"),
      text_setting("sample-weights", "NAME", options.sample_weights,
                   "the array or column that holds each sample's weight in the loss"),
      text_list_setting("ignore-arrays", "NAME,...", options.ignored_arrays,
                        "HDF5, .npz: arrays that are left unused on purpose"),
      axes_setting(options.axes),
      shape_setting("sample-shape", options.sample_shape, "gives flat samples this shape"),
      number_setting("divide-by", options.divisor, positive,
                     "divides the stored samples (default: 255 for pixels in bytes, or else 1)"),
      number_setting("divide-targets-by", options.target_divisor, positive,
                     "the same for targets that are values"),
      integer_setting("label-offset", options.label_offset, {-1e9, 1e9},
                      "subtracted from every label: 1 for labels that start at 1"),
      integer_setting("void-label", options.void_label, {-1e9, 1e9},
                      "a label that cross-entropy ignores (default: 255 in a mask)"),
      text_setting("encoding", "NAME", options.encoding,
                   "text and CSV that are not UTF-8, such as cp1252 or utf-16"),
      word_setting("token-dtype", options.token_dtype, {"uint16", "uint32"},
                   "the type of the numbers in a bare file of tokens"),
      word_setting("header", options.header, {"true", "false"},
                   "CSV: whether the first row names the columns"),
      text_list_setting("label-column", "COLUMN,...", options.label_columns,
                        "tables: the targets, by name, number from 1, 'first' or 'last'"),
      text_list_setting("ignore-columns", "COLUMN,...", options.ignored_columns,
                        "tables: columns that are neither features nor targets"),
      text_list_setting("keep-columns", "COLUMN,...", options.kept_columns,
                        "tables: columns that are features, although they look like identifiers"),
      text_list_setting("category-columns", "COLUMN,...", options.category_columns,
                        "tables: columns that are categories, although they hold numbers"),
      text_list_setting("missing-values", "TEXT,...", options.missing_values,
                        "tables: the cells that mark a gap, in place of NA and the like"),
      choice_setting("decimal", options.decimal_mark, {"auto", "point", "comma"},
                     "CSV: the decimal mark; the other mark may then group thousands"),
      size_setting("image-size", options.image_size,
                   "image folders: each image is scaled to cover this size, and its centre kept"),
      channels_setting(options.channels),
  };
}

std::vector<Setting> joined(std::vector<Setting> first, const std::vector<Setting>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

std::vector<Setting> source_settings(DataRecipe& recipe) {
  return joined(
      {
          text_setting("data", "PATH", recipe.path,
                       "the samples: a file, a list or pattern of files, a folder of images, "
                       "'synthetic' or 'synthetic-bytes'"),
          integer_setting("synthetic-samples", recipe.synthetic_samples, positive,
                          "size of the synthetic set"),
          shape_setting("synthetic-shape", recipe.synthetic_shape, "shape of a synthetic sample"),
      },
      reading_settings(recipe.reading));
}

std::vector<Setting> data_settings(DataRecipe& recipe) {
  return joined(
      source_settings(recipe),
      {
          number_list_setting("mean", recipe.mean, any_number,
                              "subtracted from every value; one number, or one per channel"),
          number_list_setting("std", recipe.deviation, positive,
                              "divides every value after --mean"),
          flag_setting("shuffle", recipe.shuffle, "draw a new sample order for each epoch"),
          augment_setting(recipe.augmentation),
          text_list_setting("augment-fields", "NAME,...", recipe.augment_fields,
                            "FILE.lockstep: the image to augment and normalise, then its masks"),
          size_setting("crop-size", recipe.crop_size,
                       "the size that the model sees; evaluation takes the centre"),
          flag_setting("fixed-targets", recipe.fixed_targets,
                       "the targets are not images, so crops and flips leave them alone"),
      });
}

bool only_locates_data(const std::string& option) {
  ReadingOptions unused;
  const std::vector<Setting> settings = reading_settings(unused);
  return option == "data" || std::ranges::count(settings, option, &Setting::name) > 0;
}

}  // namespace lockstep
