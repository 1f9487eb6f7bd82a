#pragma once

#include <algorithm>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {

// Batch norm's coefficients for one channel.
struct Channel {
  float mean;
  float scale;
  float bias;
  float mean_gradient;
  float slope;  // of the gradient against x

  float norm(float x) const { return normalised(x, mean, scale, bias); }

  float input_gradient(float gradient, float x) const {
    return scale * (gradient - (mean_gradient + slope * (x - mean)));
  }
};

// One value's contribution to the two sums of its channel.
struct Terms {
  float plain = 0;
  float product = 0;

  Terms operator+(const Terms& other) const {
    return {plain + other.plain, product + other.product};
  }
};

struct ChannelSums {
  const double* plain;
  const double* product;
};

// Channels-last values, read as strips of several pixels so that the loops are long even where the
// channels are few. Lane i of a strip belongs to channel i % channels. The arrays with one value
// for each lane lie in a kernel's scratch memory.
class ChannelStrips {
 public:
  enum Field { mean, scale, bias, mean_gradient, slope };

  static int64_t scratch_bytes(const Operand& x) {
    const int64_t channels = x.shape[1];
    const int64_t blocks = ceil_div(x.size(), block_strips * lanes_for(channels));
    return stride_for(channels) *
           (2 * byte_size(DType::f64) + (5 + 2 * blocks) * byte_size(DType::f32));
  }

  ChannelStrips(int64_t channels, const Context& ctx)
      : ctx_(&ctx),
        channels_(channels),
        lanes_(lanes_for(channels)),
        stride_(stride_for(channels)),
        sums_(reinterpret_cast<double*>(ctx.scratch)),
        fields_(reinterpret_cast<float*>(sums_ + 2 * stride_)),
        block_sums_(fields_ + 5 * stride_) {
    std::fill_n(fields_, 5 * stride_, 0.0F);
  }

  const Context& context() const { return *ctx_; }
  int64_t channels() const { return channels_; }

  Channel lane(int64_t i) const {
    const auto at = [&](Field field) { return fields_[field * stride_ + i]; };
    return {at(mean), at(scale), at(bias), at(mean_gradient), at(slope)};
  }

  template <class OfChannel>
  void set(Field field, OfChannel of_channel) const {
    float* by_lane = fields_ + field * stride_;
    for (int64_t c = 0; c < channels_; ++c) {
      by_lane[c] = of_channel(c);
    }
    for (int64_t first = channels_; first < lanes_; first += channels_) {
      std::copy_n(by_lane, channels_, by_lane + first);
    }
  }

  // Calls visit(channel, offset) for each value.
  template <class Visit>
  void for_each(int64_t pixels, Visit visit) const {
    const int64_t size = pixels * channels_;
    ctx_->share(ceil_div(size, lanes_), 2 * lanes_, [&](Piece strips) {
      vectorised([*this, strips, end = std::min(size, strips.end * lanes_), visit] {
        for (int64_t first = strips.first * lanes_; first < end; first += lanes_) {
          const int64_t count = std::min(lanes_, end - first);
          LOCKSTEP_NO_OVERLAP
          for (int64_t i = 0; i < count; ++i) {
            visit(lane(i), first + i);
          }
        }
      });
    });
  }

  // The same, and sums the Terms that it returns. Each lane sums a block of strips in float and the
  // blocks in double, first to last, and a channel's lanes are added in order.
  template <class Visit>
  ChannelSums sum(int64_t pixels, Visit visit) const {
    const int64_t size = pixels * channels_;
    const int64_t block_size = block_strips * lanes_;
    const int64_t blocks = ceil_div(size, block_size);
    ctx_->share(blocks, 2 * block_size, [&](Piece piece) {
      vectorised([*this, piece, size, block_size, visit] {
        for (int64_t block = piece.first; block < piece.end; ++block) {
          sum_block(block * block_size, std::min(size, (block + 1) * block_size), visit,
                    block_sums_ + 2 * block * stride_);
        }
      });
    });
    std::fill_n(sums_, 2 * stride_, 0.0);
    vectorised([*this, blocks] {
      for (int64_t block = 0; block < blocks; ++block) {
        for (int64_t i = 0; i < 2 * stride_; ++i) {
          sums_[i] += block_sums_[2 * block * stride_ + i];
        }
      }
    });
    for (int64_t first = channels_; first < lanes_; first += channels_) {
      for (int64_t c = 0; c < channels_; ++c) {
        sums_[c] += sums_[first + c];
        sums_[stride_ + c] += sums_[stride_ + first + c];
      }
    }
    return {sums_, sums_ + stride_};
  }

 private:
  static constexpr int64_t block_strips = 64;

  static int64_t lanes_for(int64_t channels) { return round_up(128, channels); }
  static int64_t stride_for(int64_t channels) { return round_up(lanes_for(channels), 16) + 16; }

  template <class Visit>
  void sum_block(int64_t first, int64_t end, Visit visit, float* sums) const {
    const auto add = [&](int64_t i, const Terms& terms) {
      sums[i] += terms.plain;
      sums[stride_ + i] += terms.product;
    };
    std::fill_n(sums, 2 * stride_, 0.0F);
    for (; first + 2 * lanes_ <= end; first += 2 * lanes_) {
      LOCKSTEP_NO_OVERLAP
      for (int64_t i = 0; i < lanes_; ++i) {
        const Channel channel = lane(i);
        add(i, visit(channel, first + i) + visit(channel, first + lanes_ + i));
      }
    }
    for (; first < end; first += lanes_) {
      const int64_t count = std::min(lanes_, end - first);
      LOCKSTEP_NO_OVERLAP
      for (int64_t i = 0; i < count; ++i) {
        add(i, visit(lane(i), first + i));
      }
    }
  }

  const Context* ctx_;
  int64_t channels_;
  int64_t lanes_;
  int64_t stride_;
  double* sums_;
  float* fields_;
  float* block_sums_;
};

}  // namespace lockstep::cpu
