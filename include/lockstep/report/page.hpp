#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/report/chart.hpp"

namespace lockstep {

inline constexpr std::string_view page_start =
    "<!DOCTYPE html>\n<!-- Written by lockstep compare. -->\n";

struct PageChart {
  std::string title;
  std::vector<std::vector<ChartPoint>> curves;  // by run; a run may have no points
  bool may_be_logarithmic = true;
};

struct Page {
  // A heading, and then a row for each run, which starts with its name.
  std::vector<std::vector<std::string>> table;
  std::vector<std::string> notes;
  std::vector<PageChart> charts;
};

// One HTML file with no script, which loads nothing. All of `page` is shown as text.
std::string page_html(const Page& page);

}  // namespace lockstep
