// Which GPUs and libraries are refused, and what the fingerprint holds.

#include <boost/test/unit_test.hpp>
#include <cstdlib>
#include <map>

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/error.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

// The device's fingerprint, or "refused: " and the reason, with these variables set meanwhile.
std::string opened_with(const std::map<std::string, std::string>& variables,
                        const CudaOptions& options = {}) {
  for (const auto& [name, value] : variables) {
    setenv(name.c_str(), value.c_str(), 1);
  }
  std::string result;
  try {
    World world;
    result = make_cuda_device(world, options)->info().fingerprint;
  } catch (const Error& error) {
    BOOST_CHECK(error.code() == ExitCode::bad_input);
    result = std::string("refused: ") + error.what();
  }
  for (const auto& [name, value] : variables) {
    unsetenv(name.c_str());
  }
  return result;
}

bool was_opened(const std::string& result) {
  return result.starts_with("Test Double, sm_");
}

}  // namespace

BOOST_AUTO_TEST_SUITE(cuda_versions)

BOOST_AUTO_TEST_CASE(a_gpu_too_old_for_the_build_or_for_bf16_is_refused) {
  CHECK_CONTAINS(opened_with({{"CUDA_DOUBLE_SM", "70"}}),
                 "this build needs compute capability 7.5 or newer, but Test Double has 7.0");
  BOOST_CHECK(was_opened(opened_with({{"CUDA_DOUBLE_SM", "75"}})));
  CHECK_CONTAINS(opened_with({{"CUDA_DOUBLE_SM", "75"}}, {.bf16 = true}),
                 "bf16 needs compute capability 8.0");
  BOOST_CHECK(was_opened(opened_with({{"CUDA_DOUBLE_SM", "80"}}, {.bf16 = true})));
}

BOOST_AUTO_TEST_CASE(an_old_cudnn_is_refused) {
  const auto with = [](const char* gpu, const char* cudnn) {
    return opened_with({{"CUDA_DOUBLE_SM", gpu},
                        {"CUDA_DOUBLE_CUDNN_VERSION", cudnn},
                        {"CUDA_DOUBLE_CUBLAS_VERSION", "130300"}});
  };
  CHECK_CONTAINS(with("90", "91501"), "needs cuDNN 9.16.0 or newer, but 9.15.1 is loaded");
  BOOST_CHECK(was_opened(with("90", "91600")));
  CHECK_CONTAINS(with("100", "91800"), "needs cuDNN 9.18.1 or newer");
  BOOST_CHECK(was_opened(with("100", "91801")));
}

BOOST_AUTO_TEST_CASE(a_cublas_that_is_wrong_beside_other_streams_is_refused_where_it_is) {
  const auto with = [](const char* gpu, const char* cublas) {
    return opened_with({{"CUDA_DOUBLE_SM", gpu},
                        {"CUDA_DOUBLE_CUDNN_VERSION", "91900"},
                        {"CUDA_DOUBLE_CUBLAS_VERSION", cublas}});
  };
  for (const char* gpu : {"100", "103", "110"}) {
    for (const char* faulty : {"120804", "130100", "130201"}) {
      CHECK_CONTAINS(with(gpu, faulty), "needs cuBLAS 13.1.1, or 13.3");
    }
    BOOST_CHECK(was_opened(with(gpu, "130101")));
    BOOST_CHECK(was_opened(with(gpu, "130300")));
  }
  BOOST_CHECK(was_opened(with("90", "130100")));
  BOOST_CHECK(was_opened(with("120", "130100")));
}

BOOST_AUTO_TEST_CASE(an_old_or_hanging_nccl_is_refused_only_if_it_is_used) {
  const auto with = [](const char* nccl, const char* blocking) {
    return opened_with({{"CUDA_DOUBLE_NCCL_VERSION", nccl}, {"NCCL_COMM_BLOCKING", blocking}},
                       {.transport_when_alone = true});
  };
  CHECK_CONTAINS(with("21304", "1"), "needs NCCL 2.14 or newer");
  CHECK_CONTAINS(with("22602", "0"), "NCCL 2.26.2 can hang");
  BOOST_CHECK(was_opened(with("22602", "1")));
  BOOST_CHECK(was_opened(with("22703", "0")));
  BOOST_CHECK(was_opened(opened_with({{"CUDA_DOUBLE_NCCL_VERSION", "21304"}})));
}

BOOST_AUTO_TEST_CASE(the_fingerprint_holds_all_that_changes_bits) {
  const std::string versions = opened_with({{"CUDA_DOUBLE_DRIVER_VERSION", "13020"},
                                            {"CUDA_DOUBLE_CUBLAS_VERSION", "130401"},
                                            {"CUDA_DOUBLE_CUDNN_VERSION", "92001"},
                                            {"CUDA_DOUBLE_NVRTC_VERSION", "13010"}});
  CHECK_CONTAINS(versions, "driver for 13.2, cuBLAS 13.4.1, cuDNN 9.20.1, NVRTC 13.1");
  CHECK_CONTAINS(versions, "nvcc 13.0.88");
  const std::string fused = opened_with({});
  BOOST_CHECK_EQUAL(opened_with({}, {.paths = parse_fast_paths("no-graphs")}), fused);
  BOOST_CHECK_EQUAL(opened_with({}, {.paths = parse_fast_paths("no-norms,no-graphs")}),
                    fused + ", --kernels no-norms");
}

BOOST_AUTO_TEST_CASE(hardware_queues_are_asked_for_before_main) {
  BOOST_CHECK(std::getenv("CUDA_DEVICE_MAX_CONNECTIONS") != nullptr);
}

BOOST_AUTO_TEST_SUITE_END()
