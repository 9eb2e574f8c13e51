// Hopper's warpgroup products, on boxes of 64 lines by 128 bytes with the 128-byte swizzle.
//
// The host defines IS_BF16 and TILE_N. For 8-bit operands it also defines TYPES, such as
// f32.e4m3.e5m2, and IS_INTEGER. An operand is along K if that is its contiguous axis, as 8-bit
// ones must be.
#pragma once

#ifdef TYPES
#define IS_8_BITS 1
#else
#define IS_8_BITS 0
#define IS_INTEGER 0
#if IS_BF16
#define TYPES f32.bf16.bf16
#else
#define TYPES f32.f16.f16
#endif
#endif

// FP8 products need registers of their own beside the sums, so the widest tile takes two in turn.
#if IS_8_BITS && !IS_INTEGER && TILE_N == 256
#define PRODUCT_N 128
#else
#define PRODUCT_N TILE_N
#endif

constexpr int kBox = 64;
constexpr int kBoxRowBytes = 128, kBoxBytes = kBox * kBoxRowBytes;
// A box has this much of K, and one instruction sums over a slice of that.
constexpr int kBoxDepth = IS_8_BITS ? 128 : 64, kSlices = 4, kSliceDepth = kBoxDepth / kSlices;

// A thread's part of 64×TILE_N sums. Element 4j + 2h + e is in column 8j + 2(lane % 4) + e, and in
// row 16(warp % 4) + 8h + lane / 4.
constexpr int kSumsPerThread = TILE_N / 2;
using Sums = float[kSumsPerThread];

#if IS_INTEGER
using Products = int[PRODUCT_N / 2];
#define SUM "+r"
#else
using Products = float[PRODUCT_N / 2];
#define SUM "+f"
#endif

// Describes one slice of K in the boxes that start at a shared address.
template <bool kIsAlongK>
__device__ __forceinline__ unsigned long long Describe(unsigned boxes, int slice) {
  constexpr unsigned long long kToNextBox = (kIsAlongK ? 16 : kBoxBytes) >> 4;
  constexpr unsigned long long kToNextEightRows = 8 * kBoxRowBytes >> 4, kSwizzle128 = 1;
  const unsigned start =
      ((boxes & 0x3FFFF) >> 4) + (slice * (kIsAlongK ? 32 : kSliceDepth * kBoxRowBytes) >> 4);
  return start | kToNextBox << 16 | kToNextEightRows << 32 | kSwizzle128 << 62;
}

// clang-format off
#define SUMS_8(i) SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3]), \
                  SUM(d[i + 4]), SUM(d[i + 5]), SUM(d[i + 6]), SUM(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, " \
               "%" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FIRST_30 TEN() TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_90 FIRST_60 TEN(6) TEN(7) TEN(8)

// Inline PTX numbers its operands, so each width spells out its sums and the seven that follow them.
#if PRODUCT_N == 32
#define SUMS SUMS_8(0), SUMS_8(8)
#define PLACES TEN() "%10, %11, %12, %13, %14, %15"
#define WITH_INPUTS(form) form("%16", "%17", "%18", "%19", "%20", "%21", "%22")
#elif PRODUCT_N == 64
#define SUMS SUMS_32(0)
#define PLACES FIRST_30 "%30, %31"
#define WITH_INPUTS(form) form("%32", "%33", "%34", "%35", "%36", "%37", "%38")
#elif PRODUCT_N == 128
#define SUMS SUMS_32(0), SUMS_32(32)
#define PLACES FIRST_60 "%60, %61, %62, %63"
#define WITH_INPUTS(form) form("%64", "%65", "%66", "%67", "%68", "%69", "%70")
#elif PRODUCT_N == 192
#define SUMS SUMS_32(0), SUMS_32(32), SUMS_32(64)
#define PLACES FIRST_90 "%90, %91, %92, %93, %94, %95"
#define WITH_INPUTS(form) form("%96", "%97", "%98", "%99", "%100", "%101", "%102")
#elif PRODUCT_N == 256
#define SUMS SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
#define PLACES FIRST_90 TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127"
#define WITH_INPUTS(form) form("%128", "%129", "%130", "%131", "%132", "%133", "%134")
#endif
// clang-format on

#define QUOTED(text) #text
#define TEXT_OF(macro) QUOTED(macro)
#define PRODUCT(kind, depth, adds, operands)                               \
  "{.reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async." kind \
  "sync.aligned"                                                           \
  ".m64n" TEXT_OF(PRODUCT_N) "k" #depth "." TEXT_OF(TYPES) " {" PLACES "}, " operands ";}"
#if IS_INTEGER
#define FROM_BOXES(adds, b, a, ...) PRODUCT("", 32, adds, a ", " b ", adds")
#elif IS_8_BITS
#define FROM_BOXES(adds, b, a, ...) PRODUCT("", 32, adds, a ", " b ", adds, 1, 1")
#else
#define FROM_BOXES(adds, b, a, flip_a, flip_b, ...) \
  PRODUCT("", 16, adds, a ", " b ", adds, 1, 1, " flip_a ", " flip_b)
#endif
#define FROM_REGISTERS(adds, b, a0, a1, a2, a3, ...) \
  PRODUCT("", 16, adds, "{" a0 ", " a1 ", " a2 ", " a3 "}, " b ", adds, 1, 1, 0")
#define FROM_SPARSE(adds, b, a0, a1, a2, a3, places) \
  PRODUCT("sp.", 64, adds, "{" a0 ", " a1 ", " a2 ", " a3 "}, " b ", " places ", 0, adds, 1, 1")

// Starts d = a b for one slice of K, or with `adds`, d += a b.
template <bool kAIsAlongK, bool kBIsAlongK>
__device__ __forceinline__ void StartProduct(Products& d, unsigned a, unsigned b, int slice,
                                             bool adds) {
  asm volatile(WITH_INPUTS(FROM_BOXES)
               : SUMS
               : "r"(int{adds}), "l"(Describe<kBIsAlongK>(b, slice)),
                 "l"(Describe<kAIsAlongK>(a, slice)), "n"(kAIsAlongK ? 0 : 1),
                 "n"(kBIsAlongK ? 0 : 1));
}

// This form takes B along K, and A in registers, which must not change until the product is done.
// Register 2i + h has terms 8i + 2(lane % 4) and the next, of the row that the sums' h gives.
__device__ __forceinline__ void StartProduct(Products& d, const unsigned (&a)[4], unsigned b,
                                             int slice, bool adds) {
  asm volatile(WITH_INPUTS(FROM_REGISTERS)
               : SUMS
               : "r"(int{adds}), "l"(Describe<true>(b, slice)), "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]));
}

// This form takes a 2:4 sparse FP8 A in registers, and two slices of B. Register 2i + h has the
// values kept of terms 32i + 8(lane % 4) to seven more. `places` has two bits for each value of the
// row with h = lane % 2, among the 32 terms with i = lane / 2 % 2.
__device__ __forceinline__ void StartSparseProduct(Products& d, const unsigned (&a)[4],
                                                   unsigned places, unsigned b, int slice,
                                                   bool adds) {
  asm volatile(WITH_INPUTS(FROM_SPARSE)
               : SUMS
               : "r"(int{adds}), "l"(Describe<true>(b, slice)), "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "r"(places));
}

__device__ __forceinline__ void BeginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Ends a batch of products, and returns once the batch before it has finished.
__device__ __forceinline__ void CommitAndAwaitPrevious() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// The sums are operands here, so that the compiler reads none of them earlier.
__device__ __forceinline__ void AwaitProducts(Products& d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
}
