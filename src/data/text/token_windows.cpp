// gpt's samples: windows of --context tokens, whose targets are the same tokens shifted by one.

#include <algorithm>

#include "data/dataset_kinds.hpp"
#include "data/order.hpp"
#include "data/text/token_stream.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"

namespace lockstep::data {
namespace {

class TokenWindows final : public DatasetBase {
 public:
  explicit TokenWindows(const DataRequest& request)
      : DatasetBase(request),
        stream_(request),
        context_(request.text.context),
        has_targets_(request.wants_targets()),
        is_synthetic_(request.recipe.is_synthetic()) {
    choose_split(request);
    // Shuffled windows leave about one window spare, so that each epoch can start at another token.
    info_.samples =
        shuffles_ ? std::max<int64_t>(tokens_ / context_ - 1, 1) : ceil_div(inputs(), context_);
    info_.classes = stream_.vocabulary();
    info_.assets = stream_.tokenizer();
    const std::string& tokenizer = info_.assets.at(tokenizer_kind_asset);
    info_.schema = {token_field(samples_field, Role::input, {context_}, tokenizer)};
    if (has_targets_) {
      info_.schema.push_back(token_field(targets_field, Role::target, {context_}, tokenizer));
    }
    for (Field& field : info_.schema) {
      field.stored_dtype = stream_.stored_dtype();
    }
    info_.fingerprint_covers_all = tokens_ <= TokenStream::max_scanned_tokens;
    info_.targets_per_sample = context_;
    const DType stored = stream_.stored_dtype();
    const std::string width = stored == DType::i32 ? "" : fmt::format(", {}", dtype_name(stored));
    info_.summary = fmt::format("{} ({}{}), vocabulary {}, {} of {}", counted(tokens_, "token"),
                                tokenizer, width, count_text(info_.classes),
                                counted(info_.samples, "window"), count_text(context_));
    if (tokens_ < stream_.size()) {
      info_.summary +=
          request.use == DataUse::training
              ? fmt::format("; {} more are held out", count_text(stream_.size() - tokens_))
              : "; held out of the training data";
    }

    fingerprint_ =
        text_once(fmt::format("{} tokens from {}", tokens_, first_), stream_.paths(), [&] {
          Hasher hasher;
          hasher.add_number(tokens_);
          stream_.scan(first_, tokens_,
                       [&](std::span<const int32_t> run) { hasher.add_bytes(std::as_bytes(run)); });
          return hasher.hex();
        });
  }

  // Tokens and labels, both {samples, context}. The last window of a text may end in padding.
  Grain read(const GrainSpan& span) const override {
    Tensor tokens = Tensor::zeros(DType::i32, {span.samples, context_});
    Tensor labels = tokens;
    std::ranges::fill(labels.as<int32_t>(), -1);
    int64_t at = 0;
    for (const int64_t start : starts_of(span)) {
      const int64_t length = std::min(context_, inputs() - start);
      stream_.read(first_ + start, tokens.as<int32_t>().subspan(at, length));
      if (has_targets_) {
        stream_.read(first_ + start + 1, labels.as<int32_t>().subspan(at, length));
      }
      at += context_;
    }
    Grain grain = {span, {std::move(tokens)}};
    if (has_targets_) {
      grain.inputs.push_back(std::move(labels));
    }
    return grain;
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    std::vector<std::string> found;
    for (const int64_t start : starts_of(span)) {
      found.push_back(stream_.place(first_ + start));
    }
    return found;
  }

  std::vector<std::string> files() const override {
    return is_synthetic_ ? std::vector<std::string>() : stream_.paths();
  }

  void write_cache() const override { stream_.write_cache(); }

 private:
  // The last token is only ever a target.
  int64_t inputs() const { return has_targets_ ? tokens_ - 1 : tokens_; }

  void choose_split(const DataRequest& request) {
    const double share = std::max(request.text.held_out, 0.0);
    const int64_t all = stream_.size();
    const auto kept = static_cast<int64_t>(static_cast<double>(all) * (1 - share));
    const bool splits = request.use == DataUse::training || request.use == DataUse::held_out;
    first_ = request.use == DataUse::held_out ? kept : 0;
    tokens_ = request.use == DataUse::training ? kept : all - first_;
    info_.has_held_out_part = request.use == DataUse::training && share > 0;
    if (all < (has_targets_ ? 2 : 1)) {
      refuse("{} has {}, which is too few", request.recipe.path, counted(all, "token"));
    }
    if (splits && share > 0 && std::min(kept, all - kept) < 2) {
      refuse("--held-out {} cuts the {} tokens of {} into {} and {}, but each part needs 2", share,
             all, request.recipe.path, kept, all - kept);
    }
  }

  std::vector<int64_t> starts_of(const GrainSpan& span) const {
    const EpochOrder order(info_.samples, context_, seed_, span.epoch);
    const int64_t spare = std::max<int64_t>(inputs() - info_.samples * context_, 0);
    const int64_t offset =
        RandomSequence(random_key(seed_, "text.offset"), span.epoch).below(spare + 1);
    std::vector<int64_t> starts;
    for (int64_t i = span.first; i < span.first + span.samples; ++i) {
      starts.push_back(shuffles_ ? offset + order.row(i) * context_ : i * context_);
    }
    return starts;
  }

  TokenStream stream_;
  int64_t context_;
  bool has_targets_;
  bool is_synthetic_;
  int64_t first_ = 0;  // this split is the tokens [first_, first_ + tokens_) of the stream
  int64_t tokens_ = 0;
};

}  // namespace

std::unique_ptr<Dataset> open_token_windows(const DataRequest& request) {
  return std::make_unique<TokenWindows>(request);
}

}  // namespace lockstep::data
