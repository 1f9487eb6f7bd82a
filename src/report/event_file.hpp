#pragma once

#include <tfevents.pb.h>  // generated from tfevents.proto by src/formats/build.mk

#include <cstdint>
#include <functional>
#include <span>
#include <string>

// TensorBoard's event files: Event messages, each framed as a TFRecord.

namespace lockstep {

// A NaN, such as a skipped step's gradient norm, is left out, so the curve has a gap.
void add_scalar(tfevents::Summary& summary, const std::string& tag, double value);
void add_histogram(tfevents::Summary& summary, const std::string& tag,
                   std::span<const double> values);
void add_text(tfevents::Summary& summary, const std::string& tag, const std::string& text);

std::string summary_record(int64_t step, const tfevents::Summary& summary);

// The start of a file. It makes a running TensorBoard discard its events from `first_step` on.
std::string opening_records(int64_t first_step);

using EventVisitor = std::function<void(const tfevents::Event&, const std::string& record)>;

// Stops at the first truncated or damaged record. Returns whether the whole file was valid.
bool read_events(const std::string& path, const EventVisitor& visit);

}  // namespace lockstep
