// An array beside the samples may be meant to weight, mask or split them. Only its name tells.

#include <algorithm>
#include <set>

#include "data/readers/named_arrays.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

using Words = std::set<std::string>;

const Words weight_words = {"weight", "weights", "sampleweight", "sampleweights", "w", "wt", "wts",
                            "wgt",    "wgts",    "sw",           "importance"};
const Words mask_words = {"mask",   "masks", "masked",  "validity", "invalid",
                          "ignore", "keep",  "exclude", "excluded", "missing",
                          "nodata", "qc",    "flag",    "flags"};
const Words length_words = {"length", "lengths", "len", "lens", "seqlen"};
const Words fold_words = {"split", "splits", "fold", "folds", "partition", "subset"};
// With a split's name, these make such names as is_test and train_idx.
const Words selector_words = {"is",    "in",      "for",     "idx",     "idxs",
                              "index", "indices", "indexes", "ind",     "inds",
                              "rows",  "samples", "set",     "istrain", "istest"};

// What an array with these words in its name may hold; null if nothing that matters.
const char* suspected_purpose(const Names& words) {
  const auto has_one_of = [&](const Words& known) {
    return std::ranges::any_of(words, [&](const auto& word) { return known.contains(word); });
  };
  const bool selects_a_split =
      (std::ranges::any_of(words, is_split_word) || has_one_of({"set", "istrain", "istest"})) &&
      std::ranges::all_of(words, [](const std::string& word) {
        return is_split_word(word) || selector_words.contains(word);
      });
  if (selects_a_split || has_one_of(fold_words)) {
    return "a split into training and test samples";
  }
  if (has_one_of(weight_words)) {
    return "weights";
  }
  if (has_one_of(mask_words)) {
    return "a mask";
  }
  return has_one_of(length_words) ? "the lengths of padded samples" : nullptr;
}

std::string group_of(const std::string& name) {
  return name.substr(0, name.rfind('/') + 1);
}

std::string leaf_of(const std::string& name) {
  return name.substr(name.rfind('/') + 1);
}

// Such as w_test beside x_train, or b/weights beside a/x where there is a b/x too.
bool is_for_other_samples(const std::string& name, const std::string& x_name,
                          const ArrayEntries& entries) {
  const auto split_of = [](const std::string& array) {
    const Names words = words_of(array);
    const auto found = std::ranges::find_if(words, is_split_word);
    return found == words.end() ? "" : *found;
  };
  if (!split_of(name).empty() && !split_of(x_name).empty() && split_of(name) != split_of(x_name)) {
    return true;
  }
  return group_of(name) != group_of(x_name) &&
         std::ranges::count(entries, group_of(name) + leaf_of(x_name), &ArrayEntry::name) > 0;
}

}  // namespace

void report_unused_arrays(const std::string& path, const ArrayEntries& entries, const Names& used,
                          const DataRequest& request, FileContents& contents) {
  if (!request.wants_targets()) {
    return;  // without a loss there is nothing to weight
  }
  Names unused;
  for (const ArrayEntry& entry : entries) {
    const std::string& name = entry.name;
    if (std::ranges::count(used, name) > 0 || entry.is_coordinate) {
      continue;
    }
    unused.push_back(name);
    const char* purpose = suspected_purpose(words_of(leaf_of(name)));
    const bool may_matter =
        !entry.broken_link.empty() ||
        (purpose != nullptr && !is_for_other_samples(name, contents.input_name, entries));
    if (!may_matter || name == request.recipe.reading.sample_weights ||
        std::ranges::count(request.recipe.reading.ignored_arrays, name) > 0) {
      continue;
    }
    if (is_migrated(request.schema) && !request.is_from_other_run) {
      contents.needs_old_rules = true;
      continue;
    }
    if (!entry.broken_link.empty()) {
      refuse(
          "{0}:/{1} is a link to {2}, which is missing or unreadable; restore it, or give "
          "--ignore-arrays {1}",
          path, name, entry.broken_link);
    }
    refuse(
        "{} has the array {}, which may be {}, but would have no effect; {}, or give "
        "--ignore-arrays {} to go without it",
        path, excerpt(name), purpose,
        purpose == std::string("weights") ? "train with --sample-weights " + name
                                          : "apply it to the data and remove it",
        name);
  }
  if (!unused.empty()) {
    contents.notes.push_back("unused: " + name_list(unused));
  }
}

}  // namespace lockstep::data
