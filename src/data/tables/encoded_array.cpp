#include "data/tables/encoded_array.hpp"

#include <algorithm>
#include <cstring>

#include "data/tables/roles.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

template <class Value>
class EncodedArray final : public Array {
 public:
  EncodedArray(ArrayHeader stated, std::shared_ptr<const ParsedTable> table,
               std::vector<ColumnCode> codes)
      : Array(std::move(stated)),
        table_(std::move(table)),
        codes_(std::move(codes)),
        row_values_(element_count(header.shape) / table_->rows) {}

  void read(int axis, int64_t first, int64_t count, std::byte* out) const override {
    // A shuffled table is read row by row, where allocating would cost more than encoding.
    thread_local std::vector<Value> row;
    thread_local std::vector<Cell> one_row;
    row.resize(row_values_);
    if (axis == 0 && count == 1) {
      one_row.resize(table_->width() + 1);
      const std::span<std::byte> bytes = std::as_writable_bytes(std::span(one_row));
      table_->cells->read(first * std::ssize(bytes), bytes);
      encode(one_row, row);
      std::memcpy(out, row.data(), row.size() * sizeof(Value));
      return;
    }
    const std::span wanted = axis == 0 ? std::span(row) : std::span(row).subspan(first, count);
    table_->for_each_row(axis == 0 ? first : 0, axis == 0 ? count : table_->rows,
                         [&](std::span<const Cell> cells) {
                           encode(cells, row);
                           std::memcpy(out, wanted.data(), wanted.size_bytes());
                           out += wanted.size_bytes();
                         });
  }

 private:
  void encode(std::span<const Cell> cells, std::vector<Value>& row) const {
    std::ranges::fill(row, 0);
    for (const ColumnCode& code : codes_) {
      const Cell cell = cells[code.column];
      if (!cell.is_text()) {
        row[code.offset] = static_cast<Value>(cell.number);
        continue;
      }
      const ColumnCode::Text& text = code.texts[cell.spelling()];
      if (text.at >= 0) {
        row[code.offset + text.at] = static_cast<Value>(text.value);
      }
      if (text.is_gap && code.flag >= 0) {
        row[code.offset + code.flag] = 1;
      }
    }
  }

  std::shared_ptr<const ParsedTable> table_;
  std::vector<ColumnCode> codes_;
  int64_t row_values_;
};

void decode_row(std::span<const double> values, const std::vector<Column>& columns,
                TableBuilder& builder) {
  for (const Column& column : columns) {
    const std::span own = values.first(column.features());
    values = values.subspan(own.size());
    const auto hot = static_cast<size_t>(std::ranges::find(own, 1) - own.begin());
    if (column.categories.empty()) {
      builder.add_number({column.has_gaps && own.back() != 0 ? NAN : own[0]});
    } else {
      builder.add_text(hot < column.categories.size() ? column.categories[hot] : "");
    }
  }
}

}  // namespace

ArrayPointer encoded_array(std::shared_ptr<const ParsedTable> table, std::vector<ColumnCode> codes,
                           const Shape& row_shape, DType dtype) {
  ArrayHeader header = {table->path, dtype, batched(table->rows, row_shape)};
  if (dtype == DType::f64) {
    return std::make_shared<EncodedArray<double>>(header, std::move(table), std::move(codes));
  }
  return std::make_shared<EncodedArray<float>>(header, std::move(table), std::move(codes));
}

std::shared_ptr<const ParsedTable> decoded_table(const FileContents& packed,
                                                 const Names& missing_values) {
  const auto parse = [inputs = packed.inputs, columns = packed.columns,
                      missing_values](const Parsing& parsing) {
    const ArrayHeader& header = inputs->header;
    int64_t features = 0;
    for (const Column& column : columns) {
      features += column.features();
    }
    if (element_count(header.shape) / header.shape[0] != features || header.big_endian) {
      refuse("{} does not hold the columns that its file lists; pack it again", header.place);
    }
    TableBuilder builder({.path = header.place, .names = names_of(columns)}, std::ssize(columns),
                         parsing, missing_values);
    const int64_t chunk_rows = ceil_div(1 << 16, features);
    for (int64_t first = 0; first < header.shape[0]; first += chunk_rows) {
      const int64_t count = std::min(chunk_rows, header.shape[0] - first);
      std::vector<double> values(count * features);
      std::vector<std::byte> stored(values.size() * byte_size(header.dtype));
      inputs->read(0, first, count, stored.data());
      decode(header.dtype, stored.data(), std::span(values));
      for (int64_t row = 0; row < count; ++row) {
        builder.begin_row(first + row + 1);
        decode_row(std::span(values).subspan(row * features, features), columns, builder);
      }
    }
    return builder.finish();
  };
  auto table = std::make_shared<ParsedTable>(parse({}));
  table->parse = parse;
  return table;
}

}  // namespace lockstep::data
