// The instruction sets that the kernels are compiled for. setup.py has the compiler flags of each.
#pragma once

#include "api.h"

namespace fastdil {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The one at `rank` among those that this processor can run: those of float32, best first, and then those
// whose products are in bfloat16. Past the last, both fields are null.
InstructionSet usable_instruction_set(int rank);

}  // namespace fastdil
