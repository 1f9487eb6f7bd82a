#pragma once

#include <string>

namespace lockstep {

// Marks a run that began in checkpoint format 1 or 2, and so was trained on images that were not
// turned upright, had their alpha dropped, and were cut to 8 bits. As an asset, the mark stays with
// the run across restarts, and does not pass to a new run through --init-from.
inline const std::string raw_pixels_asset = "raw_pixels";

// Likewise for a run of format 3 or earlier, whose resized-crop saw only the centre of a photo.
inline const std::string centre_crops_asset = "centre_crops";

}  // namespace lockstep
