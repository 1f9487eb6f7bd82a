#include "lockstep/report/chart.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/console.hpp"

namespace lockstep {
namespace {

constexpr int label_columns = 10;
constexpr int min_labelled_columns = 30;
constexpr int max_chart_columns = 160;

// A grid of dots, with (0, 0) at the top left. A cell is one character: a bit mask of its dots.
class Canvas {
 public:
  Canvas(int columns, int rows, bool braille)
      : across_(braille ? 2 : 1), down_(braille ? 4 : 1), cells_(rows, std::vector<int>(columns)) {}

  int width() const { return across_ * static_cast<int>(cells_[0].size()); }
  int height() const { return down_ * static_cast<int>(cells_.size()); }

  void draw_line(int from_x, int from_y, int to_x, int to_y) {
    const int length = std::max({to_x - from_x, std::abs(to_y - from_y), 1});
    for (int i = 0; i <= length; ++i) {
      const double fraction = static_cast<double>(i) / length;
      draw_dot(static_cast<int>(std::lround(std::lerp(from_x, to_x, fraction))),
               static_cast<int>(std::lround(std::lerp(from_y, to_y, fraction))));
    }
  }

  std::string row_text(int row) const {
    std::string text;
    for (const int dots : cells_[row]) {
      if (dots == 0 || down_ == 1) {
        text += dots == 0 ? ' ' : '*';
      } else {  // U+2800 + dots, in UTF-8
        text +=
            {'\xE2', static_cast<char>(0xA0 | dots >> 6), static_cast<char>(0x80 | (dots & 63))};
      }
    }
    return text.substr(0, text.find_last_not_of(' ') + 1);
  }

 private:
  void draw_dot(int x, int y) {
    constexpr int braille_bit[4][2] = {{1, 8}, {2, 16}, {4, 32}, {64, 128}};
    cells_[y / down_][x / across_] |= braille_bit[y % down_][x % across_];
  }

  int across_;
  int down_;
  std::vector<std::vector<int>> cells_;
};

std::map<int, double> column_means(const std::vector<ChartPoint>& points, int64_t last_step,
                                   int width) {
  std::map<int, double> means;
  std::vector<int64_t> counts(width);
  for (const auto [step, value] : points) {
    const double fraction = (step - 1) / std::max(static_cast<double>(last_step - 1), 1.0);
    const int x = static_cast<int>(std::lround(std::clamp(fraction, 0.0, 1.0) * (width - 1)));
    if (std::isfinite(value)) {
      double& mean = means[x];
      mean += (value - mean) / static_cast<double>(++counts[x]);
    }
  }
  return means;
}

bool locale_is_utf8() {
  for (const char* variable : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const char* name = std::getenv(variable); name != nullptr && *name != '\0') {
      return glob_matches("*utf*8*", lower_case(name));
    }
  }
  return false;
}

}  // namespace

ChartStyle chart_style(std::FILE* stream) {
  const char* stated = std::getenv("COLUMNS");
  int64_t columns = stated != nullptr ? std::atoll(stated) : 0;
  columns = columns > 0 ? columns : terminal_columns(stream);
  return {
      .columns = columns > 0 ? static_cast<int>(std::min<int64_t>(columns, max_chart_columns)) : 80,
      .braille = locale_is_utf8()};
}

std::string draw_chart(const std::string& title, const std::vector<ChartPoint>& points,
                       int64_t last_step, const ChartStyle& style) {
  const int margin = style.columns >= min_labelled_columns ? label_columns + 2 : 0;
  const int columns = style.columns - margin;
  Canvas canvas(columns, style.rows, style.braille);
  const std::map<int, double> means = column_means(points, last_step, canvas.width());
  if (means.empty()) {
    return "";
  }
  const auto mean_of = [](const auto& column) { return column.second; };
  const double low = std::ranges::min_element(means, {}, mean_of)->second;
  const double high = std::ranges::max_element(means, {}, mean_of)->second;
  const bool is_logarithmic = low > 0 && high >= 100 * low;
  const auto y_of = [&](double value) {
    const double fraction = is_logarithmic
                                ? elementary::log(high / value) / elementary::log(high / low)
                                : (high - value) / (high - low);
    return static_cast<int>(std::lround((low < high ? fraction : 0) * (canvas.height() - 1)));
  };
  std::pair<int, double> last = *means.begin();
  for (const auto& [x, value] : means) {
    canvas.draw_line(last.first, y_of(last.second), x, y_of(value));
    last = {x, value};
  }

  const auto fitted = [&](const std::string& line) { return line.substr(0, style.columns) + "\n"; };
  std::string text = fitted(is_logarithmic ? title + " (log scale)" : title);
  if (margin == 0) {
    text += fitted(fmt::format("{:.4g} to {:.4g}", low, high));
  }
  const int rows = low < high ? style.rows : 1;
  for (int row = 0; row < rows; ++row) {
    const bool has_label = row == 0 || row == rows - 1;
    const std::string label = has_label ? fmt::format("{:.4g}", row == 0 ? high : low) : "";
    text +=
        margin > 0 ? fmt::format("{:>{}} |", label.substr(0, label_columns), label_columns) : "";
    text += canvas.row_text(row) + "\n";
  }
  const std::string end = fmt::format(" step {}", count_text(last_step));
  const std::string axis = fmt::format("{:->{}}", end, columns);
  return text + fitted(margin > 0 ? fmt::format("{:>{}}{}", "+", margin, axis) : axis);
}

}  // namespace lockstep
