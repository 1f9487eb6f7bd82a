#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "cli/command_line.hpp"
#include "cli/output_file.hpp"
#include "cli/summary.hpp"
#include "cli/text_table.hpp"
#include "lockstep/report/console.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/report/page.hpp"

namespace lockstep {
namespace {

struct ComparedRun {
  std::string name;
  Checkpoint checkpoint;  // without its tensors
  std::vector<OptionValue> options;
  std::vector<Evaluation> validations;

  const RunRecord& record() const { return checkpoint.record; }

  // Each is null if there is none.
  const Evaluation* best() const {
    const auto found = std::ranges::find(validations, record().best_step, &Evaluation::step);
    return found == validations.end() ? nullptr : &*found;
  }
  const Evaluation* last() const { return validations.empty() ? nullptr : &validations.back(); }
};

ComparedRun open_compared_run(const std::string& path) {
  ComparedRun run = {path, open_run_and_warn(path)};
  run.checkpoint.state = {};
  run.checkpoint.record.assets = {};
  run.options = recipe_values(run.record().recipe);
  const ValidationRules& rules = run.record().validation;
  run.options.push_back({"best-by", rules.best_by});
  run.options.push_back({"patience", rules.patience > 0 ? std::to_string(rules.patience) : ""});
  for (const History::Validation& row : run.checkpoint.history.validations) {
    run.validations.push_back(evaluation_of(run.checkpoint.history, row));
  }
  return run;
}

// A sweep's folder may hold runs that have not saved yet, and other files.
std::vector<ComparedRun> open_compared_runs(const std::vector<std::string>& paths) {
  std::vector<ComparedRun> runs;
  for (const std::string& path : paths) {
    try {
      runs.push_back(open_compared_run(path));
    } catch (const Error& error) {
      std::error_code unreadable;
      if (!std::filesystem::exists(path, unreadable) || (runs.empty() && &path == &paths.back())) {
        throw;
      }
      print_warning(fmt::format("left out: {}", error.what()));
    }
  }
  return runs;
}

std::vector<size_t> differing_options(const std::vector<ComparedRun>& runs) {
  std::vector<size_t> indices;
  for (size_t i = 0; i < runs[0].options.size(); ++i) {
    const auto differs = [&](const auto& run) {
      return run.options[i].value != runs[0].options[i].value;
    };
    if (std::ranges::any_of(runs, differs)) {
      indices.push_back(i);
    }
  }
  return indices;
}

// In the order in which the runs first name them.
std::vector<std::string> compared_metrics(const std::vector<ComparedRun>& runs) {
  std::vector<std::string> names;
  for (const ComparedRun& run : runs) {
    for (const Evaluation& validation : run.validations) {
      for (const auto& [name, value] : validation.scalars()) {
        if (std::ranges::count(names, name) == 0) {
          names.push_back(name);
        }
      }
    }
  }
  return names;
}

double scalar_of(const Evaluation* validation, const std::string& name) {
  return validation != nullptr ? validation->scalar(name) : NAN;
}

double last_training_loss(const ComparedRun& run) {
  const std::vector<History::Step>& steps = run.checkpoint.history.steps;
  return steps.empty() ? NAN : steps.back().loss;
}

struct Parting {
  int64_t step = 0;  // 0 if every step that both have taken agrees
  std::string text;
};

Parting parting_of(const ComparedRun& run, const ComparedRun& first) {
  const std::vector<History::Step>& own = run.checkpoint.history.steps;
  const std::vector<History::Step>& other = first.checkpoint.history.steps;
  const std::pair<double History::Step::*, const char*> figures[] = {
      {&History::Step::loss, "loss"},
      {&History::Step::gradient_norm, "gradient norm"},
      {&History::Step::lr, "learning rate"}};
  const size_t common = std::min(own.size(), other.size());
  for (size_t i = 0; i < common; ++i) {
    for (const auto& [figure, name] : figures) {
      const double a = own[i].*figure;
      const double b = other[i].*figure;
      if (a != b && !(std::isnan(a) && std::isnan(b))) {
        const int digits = std::abs(a - b) < 1e-4 * std::abs(b) ? 17 : 6;
        return {static_cast<int64_t>(i) + 1,
                fmt::format("{0} parts from {1} at step {2}: its {3} is {4:.{6}g}, not {5:.{6}g}",
                            run.name, first.name, i + 1, name, a, b, digits)};
      }
    }
  }
  const bool is_identical = run.checkpoint.state_hash == first.checkpoint.state_hash;
  return {0, fmt::format("{} agrees with {} in all {} that both have taken{}", run.name, first.name,
                         counted(static_cast<int64_t>(common), "step"),
                         own.size() != other.size() ? ""
                         : is_identical             ? ", and their states are identical"
                                                    : ", but their states differ")};
}

std::vector<std::string> comparison_notes(const std::vector<ComparedRun>& runs) {
  std::vector<std::string> notes;
  const ComparedRun& first = runs[0];
  for (const ComparedRun& run : runs) {
    if (&run != &first) {
      notes.push_back(parting_of(run, first).text);
    }
    const auto note_other = [&](std::string RunRecord::*member, const char* what) {
      const std::string& own = run.record().*member;
      if (!own.empty() && !(first.record().*member).empty() && own != first.record().*member) {
        notes.push_back(fmt::format("{} has {} than {}", run.name, what, first.name));
      }
    };
    note_other(&RunRecord::data_fingerprint, "other training data");
    note_other(&RunRecord::validation_fingerprint, "other validation data");
    note_other(&RunRecord::machine_fingerprint, "another device or numerics version");
    for (const Departure& departure : run.record().departures) {
      notes.push_back(
          fmt::format("{}, from step {}: {}", run.name, departure.step, departure.text));
    }
  }
  return notes;
}

TextRows comparison_table(const std::vector<ComparedRun>& runs) {
  TextRows rows(runs.size() + 1);
  const auto add_column = [&](const std::string& heading, const auto& cell) {
    rows[0].push_back(heading);
    for (size_t i = 0; i < runs.size(); ++i) {
      const std::string text = cell(runs[i]);
      rows[i + 1].push_back(text.empty() ? "-" : text);
    }
  };
  const auto shown = [](double value) {
    return std::isnan(value) ? "" : fmt::format("{:#.5g}", value);
  };
  add_column("run", [](const ComparedRun& run) { return run.name; });
  for (const size_t i : differing_options(runs)) {
    add_column("--" + runs[0].options[i].name,
               [=](const ComparedRun& run) { return run.options[i].value; });
  }
  add_column("step", [](const ComparedRun& run) {
    const RunRecord& record = run.record();
    return record.is_finished() ? std::to_string(record.step)
                                : fmt::format("{} of {}", record.step, record.total_steps);
  });
  add_column("train loss", [&](const ComparedRun& run) { return shown(last_training_loss(run)); });
  const std::vector<std::string> metrics = compared_metrics(runs);
  if (!metrics.empty()) {
    add_column("best step", [](const ComparedRun& run) {
      return run.best() == nullptr ? "" : std::to_string(run.record().best_step);
    });
  }
  for (const std::string& name : metrics) {
    add_column("best " + name,
               [&](const ComparedRun& run) { return shown(scalar_of(run.best(), name)); });
  }
  for (const std::string& name : metrics) {
    add_column("last " + name,
               [&](const ComparedRun& run) { return shown(scalar_of(run.last(), name)); });
  }
  return rows;
}

// A few runs fit a terminal best as columns, and many as rows.
TextRows fitted(const TextRows& rows) {
  constexpr size_t max_runs_as_columns = 4;
  if (rows.size() > max_runs_as_columns + 1) {
    return rows;
  }
  TextRows turned(rows[0].size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      turned[i].push_back(row[i]);
    }
  }
  return turned;
}

std::vector<PageChart> comparison_charts(const std::vector<ComparedRun>& runs) {
  std::vector<PageChart> charts;
  const auto add_training = [&](const char* title, double History::Step::*figure) {
    PageChart& chart = charts.emplace_back(PageChart{title});
    for (const ComparedRun& run : runs) {
      std::vector<ChartPoint>& curve = chart.curves.emplace_back();
      for (const History::Step& row : run.checkpoint.history.steps) {
        curve.push_back({static_cast<double>(curve.size() + 1), row.*figure});
      }
    }
  };
  add_training("training loss", &History::Step::loss);
  for (const std::string& name : compared_metrics(runs)) {
    PageChart& chart = charts.emplace_back(PageChart{"validation " + name});
    for (const ComparedRun& run : runs) {
      std::vector<ChartPoint>& curve = chart.curves.emplace_back();
      for (const Evaluation& validation : run.validations) {
        curve.push_back({static_cast<double>(validation.step), validation.scalar(name)});
      }
    }
  }
  add_training("learning rate", &History::Step::lr);
  charts.back().may_be_logarithmic = false;  // a schedule is known by its shape
  add_training("gradient norm", &History::Step::gradient_norm);
  return charts;
}

Json comparison_json(const std::vector<ComparedRun>& runs) {
  const auto validation_json = [](const Evaluation* validation) {
    return validation != nullptr ? evaluation_json(*validation) : Json();
  };
  const std::vector<size_t> differing = differing_options(runs);
  Json list = Json::array();
  for (const ComparedRun& run : runs) {
    Json options = Json::object();
    for (const size_t i : differing) {
      options[run.options[i].name] = run.options[i].value;
    }
    const int64_t parting = parting_of(run, runs[0]).step;
    list.push_back({{"run", run.name},
                    {"options", options},
                    {"step", run.record().step},
                    {"finished", run.record().is_finished()},
                    {"state_hash", run.checkpoint.state_hash},
                    {"train_loss", last_training_loss(run)},
                    {"best", validation_json(run.best())},
                    {"last", validation_json(run.last())},
                    {"parts_at_step", parting > 0 ? Json(parting) : Json()}});
  }
  return {{"runs", list}};
}

}  // namespace

ExitCode run_compare(const Invocation& invocation) {
  std::string html;
  bool overwrite = false;
  bool json = false;
  const CommandLine line(
      invocation,
      {{"Options",
        {text_setting("html", "FILE", html, "also write one page with the table and the curves"),
         flag_setting("overwrite", overwrite,
                      "replace --html even if this command did not write it"),
         json_setting(json)}}});
  const std::vector<ComparedRun> runs = open_compared_runs(line.operands());
  const Page page = {comparison_table(runs), comparison_notes(runs),
                     html.empty() ? std::vector<PageChart>() : comparison_charts(runs)};
  if (line.has("html")) {
    std::vector<std::string> inputs;
    for (const ComparedRun& run : runs) {
      std::ranges::copy(inputs_of_run(run.record(), run.name), std::back_inserter(inputs));
    }
    check_output(html, OutputKind::page, overwrite, inputs);
    AtomicFile file(html);
    file.write(page_html(page));
    file.commit();
    mark_output(html, OutputKind::page);
  }
  if (json) {
    print_json(comparison_json(runs));
    return ExitCode::finished;
  }
  TextRows notes;
  for (const std::string& note : page.notes) {
    notes.push_back({note});
  }
  fmt::print("{}{}{}", text_table(fitted(page.table)), notes.empty() ? "" : "\n",
             text_table(notes));
  return ExitCode::finished;
}

}  // namespace lockstep
