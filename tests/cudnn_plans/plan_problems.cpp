// cudnn-plans DESCRIPTION.json   Plans the problems on standard input, as cudnn-problems lists
// them,
//                                with the real cuDNN for the described GPU. Nothing is executed.
// cudnn-plans                    Prints the description of this machine's first GPU.

#include <fstream>
#include <iostream>

#include "backend/cuda/cudnn_graphs.hpp"
#include "cudnn_plans/problem_json.hpp"
#include "lockstep/core/error.hpp"

namespace {

void plan_each_line(const nlohmann::json& description) {
  using namespace lockstep::cuda;
  const int architecture = description.at("deviceVer").get<int>() / 10;
  for (std::string line; std::getline(std::cin, line);) {
    nlohmann::json entry = nlohmann::json::parse(line);
    const CudnnProblem problem = entry.at("problem").contains("conv")
                                     ? CudnnProblem(entry.at("problem").get<ConvProblem>())
                                     : CudnnProblem(entry.at("problem").get<AttentionProblem>());
    entry["real"] = plan_json(build_cudnn_plan(problem, description.dump(), architecture));
    std::cout << entry << std::endl;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc == 1) {
      std::cout << lockstep::cuda::describe_for_cudnn(0) << '\n';
    } else {
      plan_each_line(nlohmann::json::parse(std::ifstream(argv[1])));
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
