#include <algorithm>
#include <map>
#include <tuple>

#include "data/tables/csv.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

// The first records of the file, parsed with one candidate delimiter.
struct Trial {
  Preview preview;
  int64_t numbers = 0;
  int64_t regular_rows = 0;  // those with the commonest number of cells, if that is 2 or more
  std::string error;         // reported only if this delimiter is chosen
};

void measure(Trial& trial) {
  // Titles may outnumber the samples, so rows without numbers count only in a table of text.
  std::map<size_t, int64_t> votes;
  for (const Record& record : trial.preview.records) {
    const int64_t numbers = record.count_numbers();
    trial.numbers += numbers;
    votes[record.cells.size()] += numbers > 0 ? 4 : record.cells[0].starts_with('#') ? 0 : 1;
  }
  size_t cells = 0;
  int64_t most = 0;
  for (const auto& [size, count] : votes) {
    cells = count >= most ? size : cells;
    most = std::max(most, count);
  }
  for (const Record& record : trial.preview.records) {
    if (record.cells.size() == cells) {
      trial.preview.width = std::max(trial.preview.width, record.width());
      trial.regular_rows += record.width() > 1 ? 1 : 0;
    }
  }
}

Trial try_delimiter(const Storage& text, char delimiter, const std::string& path) {
  Trial trial = {{delimiter}};
  std::vector<Record>& records = trial.preview.records;
  try {
    RecordReader reader(text, delimiter, path);
    Record record;
    int64_t cells = 0;
    for (int64_t rows = 0; (rows < 12 || (rows < 100 && cells < 10'000)) && cells < max_columns &&
                           records.size() < 1000 && reader.next(record);) {
      rows += record.count_numbers() > 0 ? 1 : 0;
      cells += std::ssize(record.cells);
      records.push_back(record);
    }
  } catch (const Error& error) {
    trial.error = error.what();
  }
  measure(trial);
  return trial;
}

// The share of the records that are regular. Trials read different numbers of records.
double regularity(const Trial& trial) {
  return static_cast<double>(trial.regular_rows) /
         std::max(static_cast<double>(trial.preview.records.size()), 1.0);
}

}  // namespace

// Of the delimiters that give regular rows, the one that yields the most numbers.
Preview find_delimiter(const Storage& text, const std::string& path) {
  std::vector<Trial> trials;
  double most_regular = 0;
  // The comma is last, to lose ties: "1,5;2,5;a" also splits into numbers at its commas.
  for (const char delimiter : {'\t', ';', '|', ','}) {
    trials.push_back(try_delimiter(text, delimiter, path));
    most_regular = std::max(most_regular, regularity(trials.back()));
  }
  const auto merit = [&](const Trial& trial) {
    const double share = regularity(trial);
    return std::tuple(share > 0.7 * most_regular, trial.numbers, share,
                      share == 0 && trial.preview.delimiter == ',');
  };
  Trial best = std::move(*std::ranges::max_element(trials, {}, merit));
  // Spaces may be padding or lie within text, so they must yield twice as many numbers.
  Trial spaces = try_delimiter(text, ' ', path);
  if ((spaces.numbers > 2 * best.numbers && regularity(spaces) >= regularity(best)) ||
      (best.numbers == 0 && regularity(best) < 0.5 && regularity(spaces) > regularity(best))) {
    best = std::move(spaces);
  }
  if (!best.error.empty()) {
    refuse("{}", best.error);
  }
  const bool is_one_column = best.preview.width == 1 && best.preview.delimiter == ',';
  if (best.preview.records.empty() ||
      (best.numbers == 0 && !is_one_column && regularity(best) < 0.5)) {
    refuse("{}", not_a_table(path));
  }
  return std::move(best.preview);
}

std::string not_a_table(const std::string& path) {
  return path +
         " is text, but has no rows of numbers or categories between commas, semicolons or tabs. "
         "To learn the text itself, use --model gpt, or an ONNX model with --context";
}

}  // namespace lockstep::data
