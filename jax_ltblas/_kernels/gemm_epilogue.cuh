// Takes a warp's 16 rows of sums through any bias and activation, and writes them.
//
// The host defines STORES_BOXES, ACCUMULATES, HAS_BIAS, ACTIVATION and KEEPS_PREACTIVATION. Without
// STORES_BOXES, the result's rows may have any length. ACCUMULATES adds to a dense f32 result.
#pragma once

#include "gemm_patches.cuh"

// TMA moves memory in units of 16 bytes.
constexpr int kUnit = 16 / sizeof(Result);

// An array of M×N results.
struct Destination {
  __device__ Result* At(const Patch& patch, int row, int column) const {
    return elements + (static_cast<long long>(patch.matrix) * m + patch.row + row) * n + column;
  }

  // This is null without STORES_BOXES.
  const TensorMap* map;
  Result* elements;
  int m, n;
};

// A writer cuts a patch into pieces, of which each thread has `kWords` words. `SumOf` gives a
// word's first element in `Sums`.

// Writes rows that start at multiples of 16 bytes. A piece is a box of 16 rows by 128 bytes.
struct BoxWriter {
  static constexpr int kColumns = kBoxRowBytes / sizeof(Result), kWords = 16;

  struct alignas(1024) Buffer {
    // Gives the place of an element under the 128-byte swizzle.
    __device__ Result* At(int row, int column) {
      return &elements[row][column ^ (row & 7) * kUnit];
    }

    Result elements[kWarpRows][kColumns];
  };
  // The warp fills one buffer while TMA reads the other.
  using Staging = Buffer[2];

  __device__ static int SumOf(int piece, int word) { return (piece * kWords + word) * kPerWord; }

  __device__ __forceinline__ void Write(const unsigned* words, const Destination& to,
                                        const Patch& patch, int piece) {
    const int lane = threadIdx.x % 32, rows = patch.row_end - patch.row;
    const int column = patch.column + piece * kColumns;
    if (column >= to.n) return;
    Buffer& buffer = staging[next];
    WaitForStores<1>();
    __syncwarp();
    Fill(buffer, words);
    FenceBeforeCopy();
    __syncwarp();
    if (ACCUMULATES || rows >= kWarpRows) {
      if (IsElected()) {
        ACCUMULATES ? AddBox(&buffer, *to.map, patch.matrix, patch.row, column)
                    : StoreBox(&buffer, *to.map, patch.matrix, patch.row, column);
      }
      next ^= 1;
      return;
    }
    // TMA cannot stop at a group's last row, so each eighth of the warp copies a row.
    const int own = lane % 8 * kUnit;
#pragma unroll 1
    for (int row = lane / 8; row < rows && own < to.n - column; row += 4) {
      *reinterpret_cast<uint4*>(to.At(patch, row, column + own)) =
          *reinterpret_cast<uint4*>(buffer.At(row, own));
    }
    __syncwarp();
  }

  __device__ __forceinline__ static void Fill(Buffer& buffer, const unsigned* words) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned* four = words + 4 * i;
#if RESULT_BYTES == 4
      const int row = lane / 4, column = 8 * i + lane % 4 * 2;
      *reinterpret_cast<uint2*>(buffer.At(row, column)) = {four[0], four[1]};
      *reinterpret_cast<uint2*>(buffer.At(row + 8, column)) = {four[2], four[3]};
#else
      StoreSquare(buffer.At(lane % 16, 16 * i + lane / 16 * 8), four);
#endif
    }
  }

  Staging& staging;
  int next = 0;
};

// Writes rows of any length. A piece has eight rows. Each is staged as far from a multiple of 16
// bytes as it lies in the result, so that TMA can copy all of it but a few elements at each end.
struct LineWriter {
  static constexpr int kColumns = TILE_N / 2 * kPerWord, kWords = TILE_N / 8;

  struct alignas(16) Staging {
    Result lines[8][kColumns + kUnit];
  };

  __device__ static int SumOf(int piece, int word) {
    const int element = word * kPerWord;
    return piece / 2 * (kColumns / 2) + element / 2 * 4 + piece % 2 * 2 + element % 2;
  }

  // The four lanes that hold a row's sums also write it.
  __device__ __forceinline__ void Write(const unsigned* words, const Destination& to,
                                        const Patch& patch, int piece) {
    const int row = threadIdx.x % 32 / 4 + piece % 2 * 8, member = threadIdx.x % 4;
    const int column = patch.column + piece / 2 * kColumns;
    if (column >= to.n) return;
    Result* const line = to.At(patch, row, column);
    const int shift = reinterpret_cast<unsigned long long>(line) % 16 / sizeof(Result);
    Result* const staged = staging.lines[row % 8] + shift;
    WaitForStores<0>();
    __syncwarp();
#pragma unroll
    for (int element = 0; element < kWords * kPerWord; element += kPerWord) {
      StoreWord(staged + element / 2 * 8 + 2 * member + element % 2, words[element / kPerWord]);
    }
    FenceBeforeCopy();
    __syncwarp();
    const int length = row < patch.row_end - patch.row ? min(kColumns, to.n - column) : 0;
    const int head = min(-shift & (kUnit - 1), length), body = (length - head) & -kUnit;
    if (member == 0 && body) StoreBytes(staged + head, line + head, body * sizeof(Result));
#pragma unroll
    for (int i = 0; i < kUnit; i += 4) {
      const int first = i + member, last = head + body + first;
      if (first < head) line[first] = staged[first];
      if (last < length) line[last] = staged[last];
    }
  }

  Staging& staging;
};

#if STORES_BOXES
using Writer = BoxWriter;
#else
using Writer = LineWriter;
#endif

template <typename Bias>
__device__ __forceinline__ void AddBias(Sums& sums, const Bias* bias, int column, int n) {
#pragma unroll
  for (int i = 0; i < kSumsPerThread / 2; ++i) {
    const int own = column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const float term = Widen(__ldg(bias + min(own, n - 1)));
    sums[i / 2 * 4 + i % 2] += term;
    sums[i / 2 * 4 + i % 2 + 2] += term;
  }
}

// Writing a tile takes as long as several stages of products. So the epilogue holds its last pieces
// in registers, and writes them while the tensor cores are at work on the next tile.
struct Writing {
  using Staging = Writer::Staging[kMultiplyingWarps];

  static constexpr int kWords = Writer::kWords, kPieces = kSumsPerThread / kPerWord / kWords;
  // Any more would spill beside the widest tile's sums.
  static constexpr int kMostHeldWords = !IS_8_BITS || TILE_N <= 128 ? 48 : IS_INTEGER ? 32 : 0;
  static constexpr int kHeldPieces =
      kPieces * kWords < kMostHeldWords ? kPieces : kMostHeldWords / kWords;

  // Nothing may be held when this is called.
  __device__ __forceinline__ void Finish(Sums& sums, const Patch& patch) {
    if (patch.row >= patch.row_end) return;
    if (HAS_BIAS) AddBias(sums, bias, patch.column, result.n);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      unsigned words[kWords];
      if (KEEPS_PREACTIVATION) {
        Round<Identity>(sums, piece, words);
        writer.Write(words, preactivation, patch, piece);
      }
      const int slot = piece - (kPieces - kHeldPieces);
      Round<ACTIVATION>(sums, piece, slot < 0 ? words : held + slot * kWords);
      if (slot < 0) writer.Write(words, result, patch, piece);
    }
    held_patch = patch;
    next_piece = kPieces - kHeldPieces;
  }

  __device__ void Begin(Sums&, const Patch&, int) {}
  __device__ void AfterTile(const Patch&) {}

  __device__ __forceinline__ void AfterStage() {
    if (HoldsPieces()) WriteHeldPiece();
  }

  __device__ __forceinline__ void AfterSums() {
    WriteHeldPieces();
    // This shows the compiler that the scales may have these registers.
#pragma unroll
    for (int i = 0; i < kHeldPieces * kWords && IS_8_BITS; ++i) held[i] = 0;
  }

  __device__ __forceinline__ void Close() {
    WriteHeldPieces();
    WaitForStores<0>();
  }

  __device__ bool HoldsPieces() const { return kHeldPieces > 0 && next_piece < kPieces; }

  // The pieces move up, since registers have no index.
  __device__ __forceinline__ void WriteHeldPiece() {
    writer.Write(held, result, held_patch, next_piece++);
#pragma unroll
    for (int i = kWords; i < kHeldPieces * kWords; ++i) held[i - kWords] = held[i];
  }

  __device__ __forceinline__ void WriteHeldPieces() {
#pragma unroll 1
    while (HoldsPieces()) WriteHeldPiece();
  }

  __device__ __forceinline__ void WriteZeros(const Patch& patch) {
    if (patch.row >= patch.row_end) return;
    const unsigned zeros[kWords] = {};
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) writer.Write(zeros, result, patch, piece);
  }

  template <float Activation(float)>
  __device__ __forceinline__ static void Round(const Sums& sums, int piece, unsigned* words) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int first = Writer::SumOf(piece, word);
      const float values[] = {Activation(sums[first]), Activation(sums[first + kPerWord - 1])};
      words[word] = Word(values);
    }
  }

  Destination result, preactivation;
  const Result* bias;
  Writer writer;
  int next_piece = kPieces;
  Patch held_patch;
  unsigned held[kHeldPieces ? kHeldPieces * kWords : kWords];
};
