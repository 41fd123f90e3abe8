#include "python/dispatch.h"

namespace fastdil {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace baseline { extern const Kernels kKernels; }
// clang-format on

uint32_t paths_taken = 0;

InstructionSet usable_instruction_set(int rank) {
#if defined(__x86_64__)
  // These also ask whether the operating system saves the wider registers.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#if defined(FASTDIL_EMULATE_AVX512)
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq");
#endif
  if (has_avx512 && rank-- == 0) return {"avx512", &avx512::kKernels};
  if (has_avx2 && rank-- == 0) return {"avx2", &avx2::kKernels};
#endif
#if defined(__aarch64__)
  if (rank == 0) return {"neon", &neon::kKernels};
#else
  if (rank == 0) return {"baseline", &baseline::kKernels};
#endif
  return {};
}

}  // namespace fastdil
