#include "lockstep/report/page.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/shape.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

constexpr const char* page_head = R"(<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lockstep compare</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .7em; border-bottom: 1px solid #8884; text-align: right; white-space: pre }
tr > :first-child { text-align: left }
.charts { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(min(28em, 100%), 1fr)) }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 }
.curve { fill: none; stroke-width: 1.6; stroke-linejoin: round }
.curve:hover { stroke-width: 4 }
</style>
)";

// The plot's corners within an image of 520 x 300.
constexpr double plot_left = 64;
constexpr double plot_right = 496;
constexpr double plot_top = 12;
constexpr double plot_bottom = 260;

std::string html_text(std::string_view text) {
  std::string escaped;
  for (const char c : valid_utf8(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    escaped += is_markup ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return escaped;
}

// Okabe and Ito's colours, which stay apart for colour-blind readers, and then the same with
// dashes.
std::string stroke_of(size_t run) {
  constexpr const char* colours[] = {"0072b2", "d55e00", "009e73", "cc79a7",
                                     "e69f00", "56b4e9", "888888"};
  constexpr const char* dashes[] = {"none", "7 3", "2 2", "9 3 2 3"};
  return fmt::format(R"(stroke="#{}" stroke-dasharray="{}")", colours[run % std::size(colours)],
                     dashes[run / std::size(colours) % std::size(dashes)]);
}

// The finite points, as the means of at most 400 runs of neighbours.
std::vector<ChartPoint> thinned(std::vector<ChartPoint> points) {
  std::erase_if(points, [](const ChartPoint& point) { return !(std::abs(point.value) < 1e300); });
  const int64_t each = ceil_div(std::ssize(points), 400);
  std::vector<ChartPoint> means;
  for (int64_t first = 0; first < std::ssize(points); first += each) {
    const int64_t count = std::min(each, std::ssize(points) - first);
    ChartPoint& mean = means.emplace_back();
    for (int64_t i = first; i < first + count; ++i) {
      mean.step += points[i].step / static_cast<double>(count);
      mean.value += points[i].value / static_cast<double>(count);
    }
  }
  return means;
}

class PageAxis {
 public:
  // Positive values that span a factor of 100 get a log scale, if `may_be_logarithmic`.
  PageAxis(double low, double high, bool may_be_logarithmic)
      : is_logarithmic_(may_be_logarithmic && low > 0 && high > 100 * low),
        low_(scaled(low)),
        high_(scaled(high)) {
    if (high_ - low_ <= 1e-9 * std::abs(high_)) {
      const double margin = high_ != 0 ? std::abs(high_) / 10 : 1;
      low_ -= margin;
      high_ += margin;
    }
  }

  // From 0 to 1.
  double share(double value) const { return (scaled(value) - low_) / (high_ - low_); }

  // Round numbers, at least `least_gap` apart.
  std::vector<double> ticks(double least_gap) const {
    const double rough = std::max((high_ - low_) / 6, is_logarithmic_ ? 1 : least_gap);
    const double decade = elementary::pow(10.0, std::floor(log10_of(rough)));
    const double gap = decade * (rough <= decade       ? 1
                                 : rough <= 2 * decade ? 2
                                 : rough <= 5 * decade ? 5
                                                       : 10);
    std::vector<double> values;
    for (auto i = static_cast<int64_t>(std::ceil(low_ / gap)); double(i) * gap <= high_; ++i) {
      values.push_back(is_logarithmic_ ? elementary::pow(10.0, double(i) * gap) : double(i) * gap);
    }
    return values;
  }

 private:
  static double log10_of(double x) { return elementary::log(x) / elementary::log(10.0); }
  double scaled(double value) const { return is_logarithmic_ ? log10_of(value) : value; }

  bool is_logarithmic_;
  double low_;
  double high_;
};

// Empty if no run has a finite point.
std::string chart_html(PageChart chart, const Page& page) {
  double last_step = 0;
  double low = INFINITY;
  double high = -INFINITY;
  for (std::vector<ChartPoint>& curve : chart.curves) {
    curve = thinned(std::move(curve));
    for (const ChartPoint& point : curve) {
      last_step = std::max(last_step, point.step);
      low = std::min(low, point.value);
      high = std::max(high, point.value);
    }
  }
  if (low > high) {
    return "";
  }
  const PageAxis steps(0, last_step, false);
  const PageAxis values(low, high, chart.may_be_logarithmic);
  const auto x = [&](double step) {
    return plot_left + steps.share(step) * (plot_right - plot_left);
  };
  const auto y = [&](double value) {
    return plot_bottom - values.share(value) * (plot_bottom - plot_top);
  };

  std::string svg = fmt::format(R"(<text x="{}" y="296" text-anchor="middle">step</text>)",
                                (plot_left + plot_right) / 2);
  for (const double step : steps.ticks(1)) {
    svg += fmt::format(R"(<path class="grid" d="M{0:.1f} {1}V{2}"/>)"
                       R"(<text x="{0:.1f}" y="278" text-anchor="middle">{3:.0f}</text>)",
                       x(step), plot_top, plot_bottom, step);
  }
  for (const double value : values.ticks(0)) {
    svg += fmt::format(R"(<path class="grid" d="M{0} {1:.1f}H{2}"/>)"
                       R"(<text x="58" y="{1:.1f}" dy="4" text-anchor="end">{3:.6g}</text>)",
                       plot_left, y(value), plot_right, value);
  }
  for (size_t run = 0; run < chart.curves.size(); ++run) {
    const std::vector<ChartPoint>& curve = chart.curves[run];
    std::string path;
    for (const ChartPoint& point : curve) {
      path +=
          fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', x(point.step), y(point.value));
    }
    // A line alone would hide a single point.
    for (size_t i = 0; curve.size() <= 20 && i < curve.size(); ++i) {
      path += fmt::format("M{:.1f} {:.1f}a2 2 0 1 0 4 0a2 2 0 1 0-4 0", x(curve[i].step) - 2,
                          y(curve[i].value));
    }
    svg += fmt::format(R"(<path class="curve" {} d="{}"><title>{}</title></path>)", stroke_of(run),
                       path, html_text(page.table.at(run + 1).at(0)));
  }
  return fmt::format(
      R"(<figure><figcaption>{}</figcaption><svg viewBox="0 0 520 300">{}</svg></figure>)"
      "\n",
      html_text(chart.title), svg);
}

std::string table_html(const std::vector<std::vector<std::string>>& rows) {
  std::string html;
  for (size_t row = 0; row < rows.size(); ++row) {
    html += "<tr>";
    for (size_t i = 0; i < rows[row].size(); ++i) {
      const std::string key =
          row > 0 && i == 0
              ? fmt::format(
                    R"(<svg width="34" height="10"><path {} stroke-width="3" d="M0 5H26"/></svg>)",
                    stroke_of(row - 1))
              : "";
      html +=
          fmt::format("<{0}>{1}{2}</{0}>", row == 0 ? "th" : "td", key, html_text(rows[row][i]));
    }
    html += "</tr>\n";
  }
  return "<div class=\"table\"><table>\n" + html + "</table></div>\n";
}

}  // namespace

std::string page_html(const Page& page) {
  std::string html = std::string(page_start) + page_head + table_html(page.table) + "<ul>\n";
  for (const std::string& note : page.notes) {
    html += "<li>" + html_text(note) + "</li>\n";
  }
  html += "</ul>\n<div class=\"charts\">\n";
  for (const PageChart& chart : page.charts) {
    html += chart_html(chart, page);
  }
  return html + "</div>\n</html>\n";
}

}  // namespace lockstep
