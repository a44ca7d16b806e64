// Copies a batch into the buffers of a captured step, and pads it to their fixed room.
#pragma once

#include "cuda/element.h"

namespace ft::device {

// One array. Its buffer is aligned to 16 bytes, and its room is a multiple of 16 bytes.
struct PaddedArray {
  const void* from;
  void* to;
  int64_t bytes;
  int64_t end;        // the room of this array and of all before it, in units of 16 bytes
  int64_t filler;     // the 8 bytes that the padding repeats
  bool repeats_last;  // the padding repeats the last 8 bytes in place of the filler
};

// For each 16 bytes of the room of all arrays.
struct PadArrays {
  static constexpr int kMostArrays = 16;
  struct alignas(16) Unit {
    unsigned char bytes[16];
  };

  PaddedArray arrays[kMostArrays];

  FT_HOST_DEVICE void operator()(int64_t i) const {
    // Constant indices keep the arrays in parameter memory.
    PaddedArray array = arrays[0];
    int64_t first = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int k = 1; k < kMostArrays; ++k) {
      if (i >= arrays[k - 1].end) array = arrays[k], first = arrays[k - 1].end;
    }
    const auto* const from = static_cast<const unsigned char*>(array.from);
    const int64_t offset = 16 * (i - first);
    Unit unit;
    if (offset + 16 <= array.bytes && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      unit = *reinterpret_cast<const Unit*>(from + offset);
    } else {
      const int64_t filler = array.repeats_last ? *reinterpret_cast<const int64_t*>(from + array.bytes - 8) : array.filler;
      for (int k = 0; k < 16; ++k) {
        unit.bytes[k] = offset + k < array.bytes ? from[offset + k] : static_cast<unsigned char>(filler >> 8 * (k % 8));
      }
    }
    static_cast<Unit*>(array.to)[i - first] = unit;
  }
};

#define FT_PADDING_KERNELS(X) X(PadArrays)

}  // namespace ft::device
