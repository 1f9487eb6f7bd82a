#include "data/tables/spellings.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

// pandas writes the whole numbers of a column with gaps as "3.0".
std::string normal_key(const std::string& text) {
  const bool is_whole = text.ends_with(".0") && parse_number(text, DecimalMark::point);
  return is_whole ? text.substr(0, text.size() - 2) : normal_form(text);
}

// A later file may also write "7" for "007" or "1.5" for "1.50".
std::string folded_key(const std::string& text) {
  const std::optional<Number> number = parse_number(text, DecimalMark::point);
  return number ? fmt::format("{}", number->value) : folded_form(text);
}

int32_t look_up(const std::map<std::string, int32_t>& index, const std::string& key) {
  const auto found = index.find(key);
  return found == index.end() ? NameIndex::none : found->second;
}

}  // namespace

Names distinct_names(const std::vector<Spelling>& spellings, const std::string& place,
                     const std::string& column, bool is_literal) {
  struct Group {
    Spelling usual;
    std::map<std::string, int64_t> counts;
  };
  std::map<std::string, Group> groups;
  std::map<std::string, const Spelling*> codes;
  std::pair<const Spelling*, const Spelling*> clash;
  for (const Spelling& spelling : spellings) {
    const std::string normal = normal_key(spelling.text);
    const std::string folded = folded_form(normal);
    const int64_t letters =
        std::ssize(folded) - std::ranges::count_if(folded, is_continuation_byte);
    const bool is_code = letters <= 2 && folded != "no";
    if (is_code) {
      const Spelling* first = codes.try_emplace(folded, &spelling).first->second;
      if (clash.first == nullptr && normal_key(first->text) != normal) {
        clash = {first, &spelling};
      }
    }
    // The folded form comes first, so that the order of the names does not depend on their case.
    Group& group = groups[is_code || is_literal ? fmt::format("{}\n{}", folded, normal) : folded];
    const int64_t count = group.counts[spelling.text] += spelling.count;
    if (count > group.usual.count) {
      group.usual = {spelling.text, count};
    }
  }
  const bool is_alphabet = codes.size() >= 10;
  if (clash.first != nullptr && !is_literal && !is_alphabet) {
    refuse(
        "{} has {} on line {} and {} on line {}; spell them alike, or give --category-columns {} "
        "to keep them apart",
        place, excerpt(clash.first->text), clash.first->line, excerpt(clash.second->text),
        clash.second->line, column);
  }
  Names names;
  for (const auto& entry : groups) {
    names.push_back(entry.second.usual.text);
  }
  return names;
}

NameIndex::NameIndex(const Names& names) {
  for (int32_t i = 0; i < std::ssize(names); ++i) {
    const auto add = [&](Index& index, const std::string& key) {
      if (const auto [entry, is_new] = index.try_emplace(key, i); !is_new) {
        entry->second = none;
      }
    };
    exact_.try_emplace(names[i], i);
    add(normal_, normal_key(names[i]));
    add(folded_, folded_key(names[i]));
  }
}

int32_t NameIndex::find_exact(const std::string& text) const {
  return look_up(exact_, text);
}

int32_t NameIndex::find(const std::string& text) const {
  int32_t found = find_exact(text);
  found = found != none ? found : look_up(normal_, normal_key(text));
  return found != none ? found : look_up(folded_, folded_key(text));
}

}  // namespace lockstep::data
