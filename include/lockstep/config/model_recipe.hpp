#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// The options of the ResNets and MobileNet. All start unset.
struct VisionRecipe {
  double width_multiplier = 0;
  double norm_decay = -1;  // 1 - PyTorch's momentum
  double norm_epsilon = 0;

  // The vector quantisation layer, which exists if `codes` is above 0.
  int64_t codes = 0;
  int64_t splits = 0;
  std::string distance;  // "1", "2" or "inf"
  double alpha = -1;
  double beta = -1;
  double gamma = -1;
  int64_t replaced_codes = -1;
  int64_t replace_every = 0;
};

// The options of gpt and transformer, and of the text that they read. All start unset.
struct TextRecipe {
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t feed_forward = 0;
  int64_t context = 0;    // the longest sequence, in tokens
  std::string bias;       // "true" or "false"
  std::string tokens;     // "characters", "bytes" or "ids"
  std::string tokenizer;  // a file that holds the vocabulary
  int64_t vocabulary = 0;
  double held_out = -1;  // the share at the end of a text that only validation sees
};

// The options of bruno. All start unset.
struct FlowRecipe {
  int64_t sequence_length = 0;
  int64_t dense_couplings = -1;
  int64_t conv_filters = -1;  // 0 for the dense model
  int64_t conv_blocks = -1;
};

enum class Loss { cross_entropy, mse, binary_cross_entropy, output };

struct ModelRecipe {
  std::string name = "mlp";
  std::vector<int64_t> hidden;
  int64_t classes = 0;
  double dropout = 0;
  Loss loss = Loss::cross_entropy;
  double label_smoothing = 0;
  int64_t class_axis = 0;  // of an ONNX model's scores for each position; 0 if unset
  std::string init_from;
  std::string init_hash;  // the hash that the weights in init_from must have
  bool replace_head = false;
  std::vector<std::string> freeze;
  VisionRecipe vision;
  TextRecipe text;
  FlowRecipe flow;
  std::vector<double> class_weights;
  bool balances_classes = false;  // until the data has given the class weights
  std::vector<double> positive_weights;

  bool weights_classes() const { return balances_classes || !class_weights.empty(); }
  bool is_onnx() const;
  bool is_captured() const;                                    // by lockstep.export()
  bool is_file() const { return is_onnx() || is_captured(); }  // `name` is then its path
};

// The options that only some models take, and among them those of VisionRecipe.
std::vector<Setting> architecture_settings(ModelRecipe& recipe);
std::vector<Setting> vision_settings(VisionRecipe& recipe);

}  // namespace lockstep
