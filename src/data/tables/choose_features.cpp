// Which columns of a set become features, and of what kind.

#include <algorithm>
#include <map>

#include "data/tables/table_set.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

void check_count(const TableFile& file, size_t count, const std::string& other) {
  if (file.features.size() != count) {
    refuse("{} has {} for features, but {} has {}; name any others with --ignore-columns",
           file.table->path, counted(std::ssize(file.features), "column"), other, count);
  }
}

void match_trained_columns(TableSet& set, const std::vector<Column>& trained) {
  const Names names = names_of(trained);
  for (TableFile& file : set.files) {
    const ParsedTable& table = *file.table;
    if (names.empty() || table.names.empty()) {
      check_count(file, trained.size(), "the training data");
      // Row numbers that training left out by name would shift every feature.
      const ColumnProfile& first = table.columns[file.features[0]];
      if (!names.empty() && first.counts_up && first.numbers >= 10 &&
          !file.kept_columns.contains(file.features[0])) {
        refuse(
            "{} has no header, and its column {} counts the rows; add the header of the "
            "training data",
            table.path, file.features[0] + 1);
      }
      continue;
    }
    file.features = match_names(names, table.names, file.features);
    if (const auto gap = std::ranges::find(file.features, -1); gap != file.features.end()) {
      refuse("{} lacks the feature {} of the training data; it has {}{}", table.path,
             excerpt(names[gap - file.features.begin()]), table.columns_text(),
             file.is_packed ? ". If pack left it out, pack again with --keep-columns" : "");
    }
  }
  for (const Column& column : trained) {
    set.kinds.push_back(column.categories.empty() ? ColumnKind::numbers : ColumnKind::categories);
  }
}

// Puts all files' features in one order, with -1 where a file lacks one.
void align_files(TableSet& set) {
  const TableFile& first = set.files[0];
  if (std::ranges::any_of(set.files, [](const auto& file) { return file.table->names.empty(); })) {
    for (const TableFile& file : set.files) {
      check_count(file, first.features.size(), first.table->path);
    }
    return;
  }
  Names names;
  for (TableFile& file : set.files) {
    ColumnIndices aligned = match_names(names, file.table->names, file.features);
    const std::set<int64_t> matched(aligned.begin(), aligned.end());
    for (const int64_t column : file.features) {
      if (!matched.contains(column)) {
        aligned.push_back(column);
        names.push_back(file.table->names[column]);
      }
    }
    file.features = std::move(aligned);
  }
  for (TableFile& file : set.files) {
    file.features.resize(names.size(), -1);
  }
}

void infer_kinds(TableSet& set) {
  const size_t count = set.files[0].features.size();
  std::map<ColumnKind, Names> left_out;
  std::vector<size_t> used;
  for (size_t i = 0; i < count; ++i) {
    ColumnHints hints = {.has_usual_gaps = set.has_usual_gaps(),
                         .takes_integers = is_integer(set.request.input_dtype),
                         .is_only_feature = count == 1};
    Parts parts;
    const TableFile* lacking = nullptr;
    for (const TableFile& file : set.files) {
      const int64_t column = file.features[i];
      if (column < 0) {
        lacking = &file;
        continue;
      }
      parts.push_back({file.table.get(), column});
      hints.is_kept = hints.is_kept || file.is_packed || file.kept_columns.contains(column);
      hints.is_category = hints.is_category || file.category_columns.contains(column);
    }
    const ColumnKind kind = feature_kind(parts, hints);
    if (kind != ColumnKind::numbers && kind != ColumnKind::categories) {
      left_out[kind].push_back(parts[0].name());
      continue;
    }
    if (lacking != nullptr) {
      refuse("{} has the column {}, but {} lacks it; give all files of a set the same features",
             parts[0].table->path, parts[0].name(), lacking->table->path);
    }
    used.push_back(i);
    set.kinds.push_back(kind);
  }
  for (const auto& [kind, names] : left_out) {
    // Without names, a later file could not show which of its columns to leave out.
    if (set.files[0].table->names.empty()) {
      refuse(
          "{0} has no header, and its column {1} {2}; give --ignore-columns {1} or --keep-columns "
          "{1}",
          set.files[0].table->path, names[0],
          kind == ColumnKind::empty ? "is empty" : "looks like identifiers or free text");
    }
    set.notes.push_back(fmt::format("left out as {}: {}",
                                    kind == ColumnKind::identifiers ? "identifiers"
                                    : kind == ColumnKind::empty     ? "empty"
                                                                    : "free text",
                                    join(names, " ")));
  }
  for (TableFile& file : set.files) {
    for (size_t i = 0; i < used.size(); ++i) {
      file.features[i] = file.features[used[i]];
    }
    file.features.resize(used.size());
  }
}

}  // namespace

void choose_features(TableSet& set) {
  const std::vector<Column>& trained = trained_columns(set.request, samples_field);
  const TableFile& first = set.files[0];
  if (!trained.empty()) {
    match_trained_columns(set, trained);
  } else if (!set.request.schema.empty()) {
    // The model was trained on plain arrays, so all columns are numbers, in their order.
    for (const TableFile& file : set.files) {
      check_count(file, first.features.size(), first.table->path);
    }
    set.kinds.assign(first.features.size(), ColumnKind::numbers);
  } else {
    align_files(set);
    infer_kinds(set);
  }
  if (set.kinds.empty()) {
    refuse("{} has {}, which leaves none for the features{}", first.table->path,
           first.table->columns_text(),
           set.notes.empty() ? "" : " (" + join(set.notes, ", ") + "; see --keep-columns)");
  }
  for (TableFile& file : set.files) {
    for (size_t i = 0; i < set.kinds.size(); ++i) {
      if (set.kinds[i] == ColumnKind::categories) {
        file.parsing.text_columns.insert(file.features[i]);
      } else {
        file.number_columns.push_back(file.features[i]);
      }
    }
  }
}

}  // namespace lockstep::data
