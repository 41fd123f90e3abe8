// The entries of this instruction set's `Kernels`.
#pragma once

#include "api.h"

namespace fastdil::FASTDIL_ISA {

int64_t run_stage(const StageCall& call, void* workspace);
int64_t run_window(const WindowCall& call, void* workspace);
int64_t run_loss(const LossCall& call, void* workspace);
int64_t run_program(const ProgramCall& call, void* workspace);

extern const Kernels kKernels;

}  // namespace fastdil::FASTDIL_ISA
