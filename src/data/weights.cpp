// The samples' weights in the loss. They are no field of the schema, so later files may lack them.

#include <algorithm>
#include <cmath>

#include "data/axes.hpp"
#include "data/source.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {

void Source::add_weights(Shard& shard, const DataRequest& request) {
  const std::string& name = request.recipe.reading.sample_weights;
  const ArrayPointer& weights = shard.contents.weights;
  if (weights == nullptr) {
    if (!name.empty() && request.is_for_training()) {
      refuse(
          "--sample-weights is {}, but the file of {} has no such array or column; they can come "
          "from HDF5, netCDF, .npz and tables",
          excerpt(name), shard.rows[0].place());
    }
    return;
  }
  const Shape shape = weights->logical_shape();
  if (!equal_when_squeezed(shape, {shard.rows[0].count()})) {
    refuse("{} has the shape {}, but --sample-weights needs one number for each of {} samples",
           weights->header.place, shape_text(shape), shard.rows[0].count());
  }
  std::vector<int> axes = axes_in_order(shape.size());
  std::swap(axes[0], axes[std::ranges::max_element(shape) - shape.begin()]);
  shard.weights.emplace(weights, axes, caches_.back());
  info_.has_weights = true;
}

void Source::read_weights(int64_t first, std::span<float> out) const {
  for (int64_t done = 0; done < std::ssize(out);) {
    const Shard& shard = shard_of(first + done);
    const int64_t row = first + done - shard.first;
    const int64_t count = std::min(std::ssize(out) - done, shard.rows[0].count() - row);
    const std::vector<float> weights = shard.weights
                                           ? read_decoded<float>(*shard.weights, row, count)
                                           : std::vector<float>(count, 1);
    for (const float weight : weights) {
      if (!std::isfinite(weight) || weight < 0) {
        refuse("{}: its weight is {}, but must be a number of 0 or more", place(0, first + done),
               std::isnan(weight) ? "missing" : fmt::format("{}", weight));
      }
      out[done++] = weight;
    }
  }
}

}  // namespace lockstep::data
