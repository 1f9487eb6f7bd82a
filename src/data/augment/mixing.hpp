#pragma once

#include <optional>
#include <vector>

#include "data/box.hpp"
#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// Mixup and CutMix as in torchvision: a step draws one share and one box, and each sample's partner
// is the one before it in the global batch. The first one's is the last.
class Mixer {
 public:
  // `zooms` has zoom_between() for each field that has the image's pixels, and 0 for the others.
  // Refuses fields that cannot be mixed.
  Mixer(const DataInfo& info, Shape image, std::vector<int64_t> zooms, const DataRequest& request);

  // The partner of the span's first sample.
  GrainSpan first_partner(const GrainSpan& span) const;
  // `before` is that partner's grain.
  void mix(Grain& grain, const Grain& before) const;

 private:
  struct Draw {
    float share;  // of a sample's own
    std::optional<Box> box;
  };

  Draw draw(int64_t step) const;
  void mix_field(size_t field, Tensor& own, const Tensor& partners, const Draw& drawn) const;

  Augmentation options_;
  Shape image_;
  std::vector<int64_t> zooms_;
  bool loss_takes_partners_;
  int64_t samples_;
  int64_t batch_;
  uint64_t key_;
};

}  // namespace lockstep::data
