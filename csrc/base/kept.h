// Weights in the layouts that the products want, kept between calls where the parameters never change.
//
// The layouts depend on the length of the input, so each is made when a call first needs it. A block is never
// changed or removed once it is listed, so calls on any number of threads read the lists without a lock.
#pragma once

#include <stdlib.h>

#include "base/matrix.h"
#include "base/paths.h"

namespace fastdil::FASTDIL_ISA {

enum class KeptKind : uint64_t { projection, branch, attention };

// The memory that prepare(arena) has laid out and filled, in this call or an earlier one with the same key.
// Null if the call keeps nothing or memory has run out. `lay_out(arena)` only takes that memory.
template <class LayOut, class Prepare>
float* kept_memory(const StageCall& call, KeptKind kind, uint64_t variant, const LayOut& lay_out,
                   const Prepare& prepare) {
  if (!call.kept) return nullptr;
  const uint64_t key = variant << 2 | static_cast<uint64_t>(kind);
  Kept::Block** list = &call.kept->lists[key % 61];
  for (Kept::Block* block = __atomic_load_n(list, __ATOMIC_ACQUIRE); block; block = block->next) {
    if (block->key != key) continue;
    note(Path::kept);
    return reinterpret_cast<float*>(block + 1);
  }

  Arena measured(nullptr);
  lay_out(measured);
  auto* block = static_cast<Kept::Block*>(aligned_alloc(64, sizeof(Kept::Block) + measured.bytes()));
  if (!block) return nullptr;
  Arena arena(block + 1);
  prepare(arena);
  *block = {__atomic_load_n(list, __ATOMIC_RELAXED), key};
  while (!__atomic_compare_exchange_n(list, &block->next, block, true, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
  }
  return reinterpret_cast<float*>(block + 1);
}

}  // namespace fastdil::FASTDIL_ISA
