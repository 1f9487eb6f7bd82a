#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// Adds the parts of --augment that change the model's values: colours, erasing and mixing.
// `augmented` names the image, and then the fields that may move with its pixels. Refuses data that
// they do not suit, and returns `data` itself if there are none.
std::unique_ptr<Dataset> with_value_augmentation(std::unique_ptr<Dataset> data,
                                                 const std::vector<std::string>& augmented,
                                                 const DataRequest& request);

}  // namespace lockstep::data
