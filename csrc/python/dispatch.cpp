#include "python/dispatch.h"

namespace fastdil {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace baseline { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace emulated_bf16 { extern const Kernels kKernels; }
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
  if (rank-- == 0) return {"neon", &neon::kKernels};
#else
  if (rank-- == 0) return {"baseline", &baseline::kKernels};
#endif
#if defined(FASTDIL_HAS_AVX512_BF16)
  // Intel's processors have the instruction too, but multiply with it at about half the speed of float32.
  const bool has_bfloat16 = has_avx512 && __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel");
  if (has_bfloat16 && rank-- == 0) return {"avx512_bf16", &avx512_bf16::kKernels};
#endif
#if defined(FASTDIL_HAS_EMULATED_BF16)
#if defined(__x86_64__)
  if (!has_avx2) return {};
#endif
  if (rank-- == 0) return {"emulated_bf16", &emulated_bf16::kKernels};
#endif
  return {};
}

}  // namespace fastdil
