// Warpgroup MMA (wgmma). `left` is operand A, and `right` is operand B, which is in shared memory.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/warp.cuh"

namespace braid::ptx {

/// Which axis of an operand is contiguous in shared memory: kDepth is K-major and kColumns is MN-major.
enum class Major : std::uint8_t { kDepth = 0, kColumns = 1 };

/// Describes an operand with the 128-byte swizzle, whose groups of 8 rows are 1024 bytes apart.
class MatrixDescriptor {
 public:
  /// `box_bytes` is the distance to the next 64 elements along the contiguous axis.
  __device__ MatrixDescriptor(const void* start, std::uint32_t box_bytes)
      : low_((shared_address(start) & 0x3FFFF) >> 4 | (box_bytes >> 4) << 16) {}

  [[nodiscard]] __device__ std::uint64_t advanced(std::uint32_t bytes) const {
    return kSwizzled | std::uint64_t{1024 >> 4} << 32 | (low_ + (bytes >> 4));
  }

  /// A descriptor with a stride of 0, so that every group of 8 rows reads the first group.
  [[nodiscard]] __device__ std::uint64_t repeated() const { return kSwizzled | low_; }

 private:
  static constexpr std::uint64_t kSwizzled = std::uint64_t{1} << 62;

  std::uint32_t low_;
};

/// Must separate ordinary writes to registers from the first wgmma that uses them.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Commits the wgmmas issued so far as one group.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most the latest kPending commit groups are still running.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// The compiler does not know that wgmma is asynchronous. This stops it moving uses of these registers across
/// a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) asm volatile("" : "+f"(registers[index])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) asm volatile("" : "+r"(registers[index])::"memory");
}

// An asm statement needs every operand spelled out. The left operand and the options follow the accumulators.
#define BRAID_SUMS_8(n)                                                                                \
  "+f"(sums[(n)]), "+f"(sums[(n) + 1]), "+f"(sums[(n) + 2]), "+f"(sums[(n) + 3]), "+f"(sums[(n) + 4]), \
      "+f"(sums[(n) + 5]), "+f"(sums[(n) + 6]), "+f"(sums[(n) + 7])
#define BRAID_SUMS_16 BRAID_SUMS_8(0), BRAID_SUMS_8(8)
#define BRAID_SUMS_32 BRAID_SUMS_16, BRAID_SUMS_8(16), BRAID_SUMS_8(24)
#define BRAID_SUMS_40 BRAID_SUMS_32, BRAID_SUMS_8(32)
#define BRAID_SUMS_48 BRAID_SUMS_40, BRAID_SUMS_8(40)
#define BRAID_SUMS_64 BRAID_SUMS_48, BRAID_SUMS_8(48), BRAID_SUMS_8(56)
#define BRAID_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define BRAID_NAMES_32 \
  BRAID_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BRAID_NAMES_40 BRAID_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BRAID_NAMES_48 BRAID_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BRAID_NAMES_64 \
  BRAID_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BRAID_WGMMA(type, columns, count, operands, keep, major)                         \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " keep                            \
               ", 0;\n"                                                                  \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type     \
               " {" BRAID_NAMES_##count "}, " operands ", keep, 1, 1, " major ";\n}"     \
               : BRAID_SUMS_##count                                                      \
               : "r"(left.registers[0]), "r"(left.registers[1]), "r"(left.registers[2]), \
                 "r"(left.registers[3]), "l"(right), "r"(static_cast<int>(accumulate)),  \
                 "n"(static_cast<int>(kMajor)))
#define BRAID_WGMMA_OF(type)                                                                          \
  if constexpr (kColumns == 64) BRAID_WGMMA(type, 64, 32, "{%32, %33, %34, %35}, %36", "%37", "%38"); \
  if constexpr (kColumns == 80) BRAID_WGMMA(type, 80, 40, "{%40, %41, %42, %43}, %44", "%45", "%46"); \
  if constexpr (kColumns == 96) BRAID_WGMMA(type, 96, 48, "{%48, %49, %50, %51}, %52", "%53", "%54"); \
  if constexpr (kColumns == 128) BRAID_WGMMA(type, 128, 64, "{%64, %65, %66, %67}, %68", "%69", "%70")

/// Issues sums = left * right, plus sums if `accumulate`, with M = 64, N = kColumns and K = 16.
template <typename Element, Major kMajor, int kColumns>
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to the sums.
__device__ __forceinline__ void wgmma(float* sums, const Fragment& left, std::uint64_t right,
                                      bool accumulate) {
  static_assert(kColumns == 64 || kColumns == 80 || kColumns == 96 || kColumns == 128);
  if constexpr (std::is_same_v<Element, __half>) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    BRAID_WGMMA_OF("f16");
  } else {
    BRAID_WGMMA_OF("bf16");
  }
}

#define BRAID_SHARED_INPUTS \
  "l"(left), "l"(right), "r"(static_cast<int>(accumulate)), "n"(static_cast<int>(kMajor))
#define BRAID_SHARED_WGMMA(type, columns, count, operands, keep, major)                         \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, " keep                                   \
               ", 0;\n"                                                                         \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type            \
               " {" BRAID_NAMES_##count "}, " operands ", keep, 1, 1, " major ", " major ";\n}" \
               : BRAID_SUMS_##count                                                             \
               : BRAID_SHARED_INPUTS)
#define BRAID_SHARED_WGMMA_OF(type)                                                       \
  if constexpr (kCount == 16) BRAID_SHARED_WGMMA(type, 32, 16, "%16, %17", "%18", "%19"); \
  if constexpr (kCount == 32) BRAID_SHARED_WGMMA(type, 64, 32, "%32, %33", "%34", "%35")

/// The same for N = 2 * kCount, with A in shared memory too. kMajor applies to both operands.
template <typename Element, Major kMajor, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], std::uint64_t left, std::uint64_t right,
                                      bool accumulate) {
  static_assert(kCount == 16 || kCount == 32);
  if constexpr (std::is_same_v<Element, __half>) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    BRAID_SHARED_WGMMA_OF("f16");
  } else {
    BRAID_SHARED_WGMMA_OF("bf16");
  }
}

#define BRAID_BYTE_INPUTS                                                                         \
  "r"(left.registers[0]), "r"(left.registers[1]), "r"(left.registers[2]), "r"(left.registers[3]), \
      "l"(right), "r"(static_cast<int>(accumulate))
#define BRAID_INTEGERS_8(n)                                                                            \
  "+r"(sums[(n)]), "+r"(sums[(n) + 1]), "+r"(sums[(n) + 2]), "+r"(sums[(n) + 3]), "+r"(sums[(n) + 4]), \
      "+r"(sums[(n) + 5]), "+r"(sums[(n) + 6]), "+r"(sums[(n) + 7])
#define BRAID_INTEGERS_64                                                               \
  BRAID_INTEGERS_8(0), BRAID_INTEGERS_8(8), BRAID_INTEGERS_8(16), BRAID_INTEGERS_8(24), \
      BRAID_INTEGERS_8(32), BRAID_INTEGERS_8(40), BRAID_INTEGERS_8(48), BRAID_INTEGERS_8(56)

/// 8-bit wgmmas have K = 32 and need a K-major B. This one takes int8, with N = 128.
__device__ __forceinline__ void wgmma_bytes(int (&sums)[64], const Fragment& left, std::uint64_t right,
                                            bool accumulate) {
  asm volatile(
      "{\n.reg .pred keep;\nsetp.ne.b32 keep, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" BRAID_NAMES_64
      "}, {%64, %65, %66, %67}, %68, keep;\n}"
      : BRAID_INTEGERS_64
      : BRAID_BYTE_INPUTS);
}

/// This one takes uint8, with both operands in shared memory, and overwrites the accumulator.
__device__ __forceinline__ void wgmma_bytes(int (&sums)[64], std::uint64_t left, std::uint64_t right) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {" BRAID_NAMES_64 "}, %64, %65, 0;"
               : BRAID_INTEGERS_64
               : "l"(left), "l"(right));
}

/// These take E4M3, with N = 64 or 72. Their accumulators keep only about 13 bits.
__device__ __forceinline__ void wgmma_bytes(float (&sums)[32], const Fragment& left, std::uint64_t right,
                                            bool accumulate) {
  asm volatile(
      "{\n.reg .pred keep;\nsetp.ne.b32 keep, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" BRAID_NAMES_32
      "}, {%32, %33, %34, %35}, %36, keep, 1, 1;\n}"
      : BRAID_SUMS_32
      : BRAID_BYTE_INPUTS);
}

__device__ __forceinline__ void wgmma_bytes(float (&sums)[36], const Fragment& left, std::uint64_t right,
                                            bool accumulate) {
  asm volatile(
      "{\n.reg .pred keep;\nsetp.ne.b32 keep, %41, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" BRAID_NAMES_32
      ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, keep, 1, 1;\n}"
      : BRAID_SUMS_32, "+f"(sums[32]), "+f"(sums[33]), "+f"(sums[34]), "+f"(sums[35])
      : BRAID_BYTE_INPUTS);
}

#undef BRAID_BYTE_INPUTS
#undef BRAID_INTEGERS_8
#undef BRAID_INTEGERS_64
#undef BRAID_SUMS_8
#undef BRAID_SUMS_16
#undef BRAID_SUMS_32
#undef BRAID_SUMS_40
#undef BRAID_SUMS_48
#undef BRAID_SUMS_64
#undef BRAID_NAMES_16
#undef BRAID_NAMES_32
#undef BRAID_NAMES_40
#undef BRAID_NAMES_48
#undef BRAID_NAMES_64
#undef BRAID_WGMMA
#undef BRAID_WGMMA_OF
#undef BRAID_SHARED_INPUTS
#undef BRAID_SHARED_WGMMA
#undef BRAID_SHARED_WGMMA_OF

}  // namespace braid::ptx
