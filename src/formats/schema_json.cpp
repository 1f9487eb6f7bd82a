#include "lockstep/formats/schema_json.hpp"

#include <nlohmann/json.hpp>

#include "lockstep/core/error.hpp"

namespace lockstep {

// These member names are the JSON keys. A renamed member would lose its stored value.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Column, name, categories, has_gaps, fill, unit)

namespace {

DType dtype_named(const std::string& name, const std::string& origin) {
  for (int index = 0; index <= static_cast<int>(DType::f64); ++index) {
    if (dtype_name(static_cast<DType>(index)) == name) {
      return static_cast<DType>(index);
    }
  }
  refuse("the schema in {} is damaged: it has an unknown type", origin);
}

nlohmann::json field_json(const Field& field) {
  nlohmann::json keys = {{"name", field.name},
                         {"role", field.role == Role::input ? "input" : "target"},
                         {"dtype", dtype_name(field.dtype)},
                         {"shape", field.shape},
                         {"array", field.array},
                         {"axes", field.axes},
                         {"stored_dtype", nullptr},
                         {"columns", field.columns},
                         {"missing_values", field.missing_values},
                         {"image_size", field.image_size},
                         {"tokenizer", field.tokenizer},
                         {"divisor", field.divisor},
                         {"classes", field.classes},
                         {"label_offset", field.label_offset},
                         {"void_label", nullptr},
                         {"low", field.low},
                         {"high", field.high}};
  if (field.stored_dtype) {
    keys["stored_dtype"] = dtype_name(*field.stored_dtype);
  }
  if (field.void_label) {
    keys["void_label"] = *field.void_label;
  }
  return keys;
}

Field parse_field(const nlohmann::json& keys, const std::string& origin) {
  Field field;
  keys.at("name").get_to(field.name);
  field.role = keys.at("role") == "input" ? Role::input : Role::target;
  field.dtype = dtype_named(keys.at("dtype"), origin);
  keys.at("shape").get_to(field.shape);
  keys.at("array").get_to(field.array);
  keys.at("axes").get_to(field.axes);
  keys.at("columns").get_to(field.columns);
  keys.at("missing_values").get_to(field.missing_values);
  keys.at("image_size").get_to(field.image_size);
  keys.at("tokenizer").get_to(field.tokenizer);
  keys.at("divisor").get_to(field.divisor);
  keys.at("classes").get_to(field.classes);
  keys.at("label_offset").get_to(field.label_offset);
  keys.at("low").get_to(field.low);
  keys.at("high").get_to(field.high);
  if (const nlohmann::json& stored = keys.at("stored_dtype"); !stored.is_null()) {
    field.stored_dtype = dtype_named(stored, origin);
  }
  if (const nlohmann::json& label = keys.at("void_label"); !label.is_null()) {
    field.void_label = label.get<int64_t>();
  }
  return field;
}

}  // namespace

std::string schema_json(const Schema& schema) {
  nlohmann::json fields = nlohmann::json::array();
  for (const Field& field : schema) {
    fields.push_back(field_json(field));
  }
  return fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Schema parse_schema(const std::string& json, const std::string& origin) {
  Schema schema;
  try {
    for (const nlohmann::json& keys : nlohmann::json::parse(json)) {
      schema.push_back(parse_field(keys, origin));
    }
  } catch (const nlohmann::json::exception& error) {
    refuse("the schema in {} is damaged: {}", origin, error.what());
  }
  return schema;
}

}  // namespace lockstep
