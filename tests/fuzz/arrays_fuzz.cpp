// IDX, .npy, .npz, classic netCDF and CIFAR, plain or in gzip, with the choice of axes and the
// label checks.

#include "fuzz/fuzz.hpp"

void lockstep::test::fuzz_arrays(std::string_view input) {
  if (is_for_hdf5(input)) {
    return;
  }
  constexpr std::string_view divider = "|TARGETS|";
  constexpr const char* layouts[] = {"nhwc", "hwcn", "fn", "hnw"};
  const uint8_t choice = take_choice(input);
  const size_t end = input.find(divider);
  const bool is_pair = end != std::string_view::npos;
  const MemoryFile inputs(input.substr(0, end));
  const MemoryFile targets(is_pair ? input.substr(end + divider.size()) : "");

  DataRequest request;
  request.recipe.path = is_pair ? inputs.path() + "+" + targets.path() : inputs.path();
  request.recipe.reading.axes = (choice & 4) != 0 ? layouts[choice >> 6] : "";
  request.recipe.reading.label_offset = (choice & 8) != 0 ? 1 : 0;
  request.recipe.augmentation.crop =
      (choice & 16) != 0 ? Augmentation::Crop::resized : Augmentation::Crop::centre;
  request.input_dtype = (choice & 32) != 0 ? DType::i32 : DType::f32;
  open_and_read(request, choice);
}
