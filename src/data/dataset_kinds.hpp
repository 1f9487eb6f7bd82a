#pragma once

#include <memory>

#include "lockstep/data/dataset.hpp"

// The Datasets that open_dataset() picks for each SampleKind other than arrays.

namespace lockstep::data {

std::unique_ptr<Dataset> open_class_sequences(const DataRequest& request);
std::unique_ptr<Dataset> open_token_windows(const DataRequest& request);
std::unique_ptr<Dataset> open_parallel_text(const DataRequest& request);

}  // namespace lockstep::data
