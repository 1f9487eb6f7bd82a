#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace lockstep {

struct ChartPoint {
  double step;
  double value;  // left out if it is not finite
};

struct ChartStyle {
  int columns = 80;  // no line is longer
  int rows = 8;
  bool braille = false;  // 2x4 dots in each character; otherwise plain ASCII
};

// As wide as the terminal, and in Braille dots if the locale is UTF-8.
ChartStyle chart_style(std::FILE* stream);

// Draws a curve over the steps [1, last_step] as lines of text; empty if no point is finite. Points
// in one column are averaged. Positive values that span a factor of 100 get a log scale.
std::string draw_chart(const std::string& title, const std::vector<ChartPoint>& points,
                       int64_t last_step, const ChartStyle& style);

}  // namespace lockstep
