#include "data/readers/named_arrays.hpp"

#include <algorithm>

#include "data/fields/fields.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

Names names_where(Names names, const std::function<bool(const std::string&)>& holds) {
  std::erase_if(names, std::not_fn(holds));
  return names;
}

bool has_name(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

Names split_words(const std::string& name) {
  return names_where(words_of(name), is_split_word);
}

// The words that say which part of a file an array belongs to: "test" for x_test and test/images.
Names part_words(const std::string& name) {
  return names_where(words_of(name), std::not_fn(is_input_word));
}

// Whether the name says no more than "samples" or "targets", and of which split.
bool is_generic_name(const std::string& name) {
  return std::ranges::all_of(words_of(name), [](const std::string& word) {
    return is_input_word(word) || is_target_word(word) || is_split_word(word);
  });
}

class ArrayChooser {
 public:
  ArrayChooser(const Location& location, const ArrayEntries& entries, const DataRequest& request)
      : location_(location), request_(request), options_(request.recipe.reading) {
    for (const ArrayEntry& entry : entries) {
      names_.push_back(entry.name);
      const bool is_ignored =
          has_name(options_.ignored_arrays, entry.name) || entry.name == options_.sample_weights;
      if (!is_ignored && (!entry.is_coordinate || is_migrated(request.schema))) {
        variables_.push_back(entry.name);
      }
    }
  }

  const Names& names() const { return names_; }

  std::string samples() const {
    if (!location_.array.empty()) {
      return required(location_.array, "for the samples");
    }
    const std::string wanted = options_.x_name.empty() ? trained(samples_field) : options_.x_name;
    std::string name = wanted.empty() ? usual_samples() : samples_like(wanted);
    const Names others = in_other_splits(name);
    if (is_later() && !others.empty() && !is_migrated(request_.schema)) {
      refuse("{0} holds {1} beside {2}; say which is meant, as {0}:{3} or {0}:{4}", location_.path,
             name_list(others), excerpt(name), others[0], name);
    }
    return name;
  }

  // Empty if the file has none.
  std::string further_input(const std::string& input, const std::string& x_name) const {
    const std::string own = counterpart(input, {}, part_words(x_name));
    return !own.empty() ? own : has_name(names_, input) ? input : "";
  }

  // Empty if the file has none for these samples, as w_test is for x_test.
  std::string weights(const std::string& x_name) const {
    const std::string& wanted = options_.sample_weights;
    if (std::string same = find(wanted); !same.empty() && !is_later()) {
      return same;
    }
    return counterpart(wanted, split_words(wanted), split_words(x_name));
  }

  // Empty unless exactly one array fits.
  std::string targets(const std::string& x_name) const {
    const bool is_stated = !options_.y_name.empty();
    if (is_stated && !is_later()) {
      return required(options_.y_name, "for --y-name");
    }
    const std::string wanted = is_stated ? options_.y_name : trained(targets_field);
    if (wanted.empty()) {
      return usual_targets(x_name);
    }
    // `wanted` goes with the samples of training. Other samples, such as x_test, have their own.
    const std::string trained_x = trained(samples_field);
    const Names now = part_words(x_name);
    const Names before = !trained_x.empty()            ? part_words(trained_x)
                         : split_words(x_name).empty() ? now
                                                       : split_words(wanted);
    const Names gone = names_where(before, [&](const auto& word) { return !has_name(now, word); });
    const Names added = names_where(now, [&](const auto& word) { return !has_name(before, word); });
    if (std::string own = counterpart(wanted, gone, added); !own.empty()) {
      return own;
    }
    const bool is_of_other_part = std::ranges::any_of(
        words_of(wanted), [&](const auto& word) { return has_name(gone, word); });
    std::string same = find(wanted);
    if (!same.empty() && !is_of_other_part && !belongs_to_other_samples(same, x_name)) {
      return same;
    }
    if (is_generic_name(wanted) || !is_later()) {
      return usual_targets(x_name);
    }
    return same.empty() ? required(wanted, "the targets of training; name others with --y-name")
                        : "";
  }

 private:
  // Validation, eval and predict, as opposed to data that a model is about to learn from.
  bool is_later() const {
    return request_.use == DataUse::evaluation || request_.use == DataUse::prediction;
  }

  std::string trained(const std::string& field_name) const {
    const Field* field = find_field(request_.schema, field_name);
    return field != nullptr ? field->array : "";
  }

  // As spelled, or else in any case. Empty if there is none.
  std::string find(std::string name) const {
    name.erase(0, name.find_first_not_of('/'));
    const Names found = names_where(
        names_, [&](const auto& other) { return lower_case(other) == lower_case(name); });
    return has_name(names_, name) ? name : found.size() == 1 ? found[0] : "";
  }

  std::string required(const std::string& name, const char* purpose) const {
    std::string found = find(name);
    if (found.empty()) {
      refuse("{} has no array '{}' ({}); it holds {}", location_.path, name, purpose,
             name_list(names_));
    }
    return found;
  }

  // The one array with the words of `name`, less `gone` and plus `added`; or else empty.
  std::string counterpart(const std::string& name, const Names& gone, const Names& added) const {
    if (gone.empty() && added.empty()) {
      return find(name);
    }
    Names words = names_where(words_of(name), [&](const auto& word) {
      return !has_name(gone, word) && !has_name(added, word);
    });
    words.insert(words.end(), added.begin(), added.end());
    const Names found = names_where(names_, [&](const std::string& other) {
      return std::ranges::is_permutation(words_of(other), words);
    });
    return found.size() == 1 ? found[0] : "";
  }

  // For x_train or x, such arrays as x_test and x_val. None for a name of another split.
  Names in_other_splits(const std::string& name) const {
    const auto is_training = [](const std::string& other) {
      return std::ranges::all_of(split_words(other),
                                 [](const auto& word) { return word.starts_with("train"); });
    };
    const auto stem = [](const std::string& other) {
      return names_where(words_of(other), std::not_fn(is_split_word));
    };
    return names_where(is_training(name) ? variables_ : Names(), [&](const std::string& other) {
      return !is_training(other) && stem(other) == stem(name);
    });
  }

  // `wanted` is from --x-name, or is the array that training read.
  std::string samples_like(const std::string& wanted) const {
    if (std::string same = find(wanted); !same.empty()) {
      return same;
    }
    if (!is_later()) {
      return options_.x_name.empty() ? usual_samples() : required(wanted, "for the samples");
    }
    if (const Names others = in_other_splits(wanted); others.size() == 1) {
      return others[0];
    }
    return is_generic_name(wanted) || variables_.size() == 1
               ? usual_samples()
               : required(wanted, "the samples of training; name others as FILE:ARRAY");
  }

  std::string usual_samples() const {
    const Names candidates = names_where(variables_, [&](const std::string& name) {
      return std::ranges::count(request_.extra_inputs, name, &Field::name) == 0;
    });
    if (has_name(candidates, request_.input_name)) {
      return request_.input_name;
    }
    Names found =
        names_where(candidates, [](const auto& name) { return is_input_word(lower_case(name)); });
    if (found.empty()) {
      // A longer name such as "x_train" or "train/images" is accepted if it is the only one.
      found =
          names_where(candidates, [](const auto& name) { return !target_names_for(name).empty(); });
    }
    if (found.size() != 1 && candidates.size() != 1) {
      refuse(
          "cannot tell which array of {} holds the samples; give it as FILE:ARRAY or with "
          "--x-name: {}",
          location_.path, name_list(names_));
    }
    return found.empty() ? candidates[0] : found[0];
  }

  // Among x, y and x_test, the array y belongs to x.
  bool belongs_to_other_samples(const std::string& y_name, const std::string& x_name) const {
    return split_words(x_name) != split_words(y_name) &&
           std::ranges::any_of(variables_, [&](const std::string& other) {
             return other != x_name && has_name(target_names_for(other), lower_case(y_name));
           });
  }

  std::string usual_targets(const std::string& x_name) const {
    const Names paired = target_names_for(x_name);
    Names found = names_where(variables_,
                              [&](const auto& name) { return has_name(paired, lower_case(name)); });
    const auto is_plain = [&](const std::string& name) {
      return name != x_name && is_target_word(lower_case(name)) &&
             !belongs_to_other_samples(name, x_name);
    };
    if (found.empty()) {
      found = names_where(variables_, is_plain);
    }
    if (found.empty()) {
      // xarray keeps labels as coordinates. A coordinate named y is a position, though.
      found = names_where(names_, [&](const std::string& name) {
        return is_plain(name) && lower_case(name) != "y" &&
               !has_name(options_.ignored_arrays, name);
      });
    }
    return found.size() == 1 ? found[0] : "";
  }

  const Location& location_;
  const DataRequest& request_;
  const ReadingOptions& options_;
  Names names_;
  Names variables_;  // those that may be chosen without being named
};

}  // namespace

FileContents choose_arrays(const Location& location, const ArrayEntries& entries,
                           const DataRequest& request, const OpenArray& open) {
  if (entries.empty()) {
    refuse("{} holds no arrays", location.path);
  }
  if (request.samples == SampleKind::fields) {
    return bind_fields(location, entries, request, open);
  }
  Names used;
  const auto use = [&](const std::string& name, Role role) {
    const ArrayEntry& entry = *std::ranges::find(entries, name, &ArrayEntry::name);
    if (!entry.broken_link.empty()) {
      refuse("{}:/{} is a link to {}, which is missing or unreadable; restore it", location.path,
             name, entry.broken_link);
    }
    used.push_back(name);
    return open(name, role);
  };
  const ArrayChooser chooser(location, entries, request);
  const std::string x_name = chooser.samples();
  FileContents contents = {.inputs = use(x_name, Role::input), .input_name = x_name};
  for (const Field& field : request.extra_inputs) {
    if (const std::string name = chooser.further_input(field.name, x_name); !name.empty()) {
      contents.extra_inputs[field.name] = use(name, Role::input);
    }
  }
  if (request.wants_targets()) {
    contents.target_name = chooser.targets(x_name);
    if (contents.target_name.empty()) {
      contents.missing_targets =
          fmt::format("cannot tell which array of {} holds the targets; name one with --y-name: {}",
                      location.path, name_list(chooser.names()));
      return contents;
    }
    contents.targets = use(contents.target_name, Role::target);
    if (const bool has_option = !request.recipe.reading.sample_weights.empty();
        has_option && !chooser.weights(x_name).empty()) {
      contents.weights = use(chooser.weights(x_name), Role::input);
    }
  }
  if (x_name != "x" || (contents.targets && contents.target_name != "y")) {
    contents.notes.push_back(contents.targets ? fmt::format("arrays {} and {}", excerpt(x_name),
                                                            excerpt(contents.target_name))
                                              : "array " + excerpt(x_name));
  }
  report_unused_arrays(location.path, entries, used, request, contents);
  return contents;
}

}  // namespace lockstep::data
