#pragma once

#include <vector>

#include "lockstep/report/events.hpp"

namespace lockstep {

// Passes each event on to a list of observers, in the order in which they were added.
class Observers : public Observer {
 public:
  void add(Observer& observer) { observers_.push_back(&observer); }

  void stepped(const StepReport& report) override { notify(&Observer::stepped, report); }
  void validated(const Evaluation& result) override { notify(&Observer::validated, result); }
  void note(const std::string& text) override { notify(&Observer::note, text); }
  void warn(const std::string& text) override { notify(&Observer::warn, text); }

 private:
  template <class Event>
  void notify(void (Observer::*method)(const Event&), const Event& event) {
    for (Observer* observer : observers_) {
      (observer->*method)(event);
    }
  }

  std::vector<Observer*> observers_;
};

}  // namespace lockstep
