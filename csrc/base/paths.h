// Records which special ways of computing have run.
#pragma once

#include "api.h"

namespace fastdil::FASTDIL_ISA {

// Only the first time writes, so the cores share the cache line without passing it back and forth.
inline void note(Path path) {
  const uint32_t bit = uint32_t{1} << static_cast<int>(path);
  if (!(__atomic_load_n(&paths_taken, __ATOMIC_RELAXED) & bit))
    __atomic_fetch_or(&paths_taken, bit, __ATOMIC_RELAXED);
}

}  // namespace fastdil::FASTDIL_ISA
