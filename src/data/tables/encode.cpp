#include "data/tables/tables.hpp"

namespace lockstep::data {

void encode_tables(std::vector<FileContents>&, const DataRequest&) {}

std::optional<FileContents> read_pandas_frame(hid_t, const std::string&, const std::string&,
                                              const DataRequest&) {
  return std::nullopt;
}

}  // namespace lockstep::data
