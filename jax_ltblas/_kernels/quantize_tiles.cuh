// Quantises tiles of 128×128 elements. A block of threads takes one, and a thread holds 8×8 of it.
//
// The host defines LAYOUTS as the initialisers of kLayouts.
#pragma once

#include "eight_bits.cuh"

struct Layout {
  // This many rows and columns have one scale: 1, kTile or kWhole.
  int rows, columns;
  bool transposed, scale_transposed;
  // If this is set, each block's largest magnitude is in memory, laid out as its scale is.
  bool has_maxima;
  // If this is set, x is first multiplied by a weight for each place along the contiguous axis of
  // the copy.
  bool weighted;
};

constexpr int kWhole = 0, kTile = 128, kPatches = kTile / kPatch;
constexpr int kThreads = kPatches * kPatches, kWarps = kThreads / 32;
// A multiprocessor runs as many blocks as its registers allow, so that one is always loading.
constexpr int kBlocksPerMultiprocessor = INPUT == float32 ? 2 : 3;

__device__ constexpr Layout kLayouts[] = {LAYOUTS};
constexpr int kLayoutCount = sizeof kLayouts / sizeof(Layout), kLast = kLayoutCount - 1;

__device__ long long Ceiling(long long length, int extent) {
  return extent == kWhole ? 1 : (length + extent - 1) / extent;
}

struct Tile {
  __device__ Tile(unsigned index, int rows, int columns)
      : rows(rows), row_end(rows), columns(columns) {
    const unsigned across = Ceiling(columns, kTile), down = Ceiling(rows, kTile);
    column = index % across * kTile;
    row = index / across % down * kTile;
    matrix = index / across / down;
  }

  __device__ long long Start() const { return matrix * rows * columns; }

  long long matrix;
  // The host keeps sizes a tile below the limit of int.
  int rows, row_end, columns, row, column;
};

// These place this thread's patch in its tile.
__device__ int PatchRow() { return threadIdx.x / kPatches; }
__device__ int PatchColumn() { return threadIdx.x % kPatches; }

// Elements beyond the tile's `row_end`, or beyond the matrix, are zero.
struct TilePatch : Patch {
  __device__ TilePatch(const char* x, const Tile& tile) {
    const int row = tile.row + PatchRow() * kPatch, column = tile.column + PatchColumn() * kPatch;
    const bool in_vectors = tile.columns % kPatch == 0 && (unsigned long long)x % 16 == 0;
    const long long stride = (long long)tile.columns * kInputBytes;
    x += (tile.Start() + column) * kInputBytes + row * stride;
    if (in_vectors) {
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        LoadVectors(words[i], x + i * stride, row + i < tile.row_end && column < tile.columns);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        LoadElements(words[i], x + i * stride, row + i < tile.row_end ? tile.columns - column : 0);
      }
    }
  }
};

// A layout quantises these elements of a patch.
template <int kIndex>
struct Weighted {
  static constexpr bool kHasWeights = kLayouts[kIndex].weighted;
  static constexpr bool kByRow = kLayouts[kIndex].transposed;

  __device__ Weighted(const Patch& patch, const float* all, const Tile& tile) : patch(patch) {
    if constexpr (kHasWeights) {
      const int length = kByRow ? tile.rows : tile.columns;
      const int first =
          kByRow ? tile.row + PatchRow() * kPatch : tile.column + PatchColumn() * kPatch;
      all += tile.matrix * length + first;
#pragma unroll
      for (int i = 0; i < kPatch; ++i) weights[i] = first + i < length ? __ldg(all + i) : 0;
    }
  }

  __device__ float At(int i, int j) const {
    return kHasWeights ? patch.At(i, j) * weights[kByRow ? i : j] : patch.At(i, j);
  }

  const Patch& patch;
  float weights[kPatch];
};

// The largest magnitudes in a tile, for one layout. As integers, they order NaN above infinity.
template <int kIndex>
struct Maxima {
  static constexpr bool kByRow = kLayouts[kIndex].rows == 1;
  static constexpr bool kByColumn = kLayouts[kIndex].columns == 1;

  // Every thread of the block must call it, and then meet at a barrier.
  __device__ void Find(const Weighted<kIndex>& patch) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    unsigned in_patch = 0;
#pragma unroll
    for (int line = 0; line < kPatch; ++line) {
      unsigned in_line = 0;
#pragma unroll
      for (int step = 0; step < kPatch; ++step) {
        const float x = kByColumn ? patch.At(step, line) : patch.At(line, step);
        in_line = max(in_line, __float_as_uint(x) & kMagnitudeBits);
      }
      if constexpr (kByRow) {
        in_line = AcrossLanes(in_line, 1, kPatches);
        if (PatchColumn() == 0) parts[0][PatchRow() * kPatch + line] = in_line;
      } else if constexpr (kByColumn) {
        in_line = AcrossLanes(in_line, kPatches, 32);
        if (lane < kPatches) parts[warp][lane * kPatch + line] = in_line;
      } else {
        in_patch = max(in_patch, in_line);
      }
    }
    if constexpr (!kByRow && !kByColumn) {
      in_patch = AcrossLanes(in_patch, 1, 32);
      if (lane == 0) parts[warp][0] = in_patch;
    }
  }

  // Gives the maximum of a row or a column if the layout has a scale for each, and else the tile's.
  __device__ unsigned OfLine(int line) const {
    unsigned largest = 0;
#pragma unroll
    for (const auto& part : parts) largest = max(largest, part[kByRow || kByColumn ? line : 0]);
    return largest;
  }

  // A row lies in one warp. Every warp has a part of each column.
  unsigned parts[kByRow ? 1 : kWarps][kByRow || kByColumn ? kTile : 1];
};

// Gives the place of the scale of a tile's line.
struct Slot {
  __device__ Slot(Layout layout, const Tile& tile, int line) {
    const int row = tile.row + (layout.rows == 1 ? line : 0);
    const int column = tile.column + (layout.columns == 1 ? line : 0);
    const long long i = layout.rows == kWhole ? 0 : row / max(layout.rows, 1);
    const long long j = layout.columns == kWhole ? 0 : column / max(layout.columns, 1);
    const long long down = Ceiling(tile.rows, layout.rows);
    const long long across = Ceiling(tile.columns, layout.columns);
    index = tile.matrix * down * across + (layout.scale_transposed ? j * down + i : i * across + j);
    is_inside = row < tile.row_end && column < tile.columns;
    is_first_in_tile = is_inside && (line == 0 || layout.rows == 1 || layout.columns == 1);
    is_first = is_first_in_tile && (layout.rows != kWhole || row == 0) &&
               (layout.columns != kWhole || column == 0);
  }

  long long index;
  // Several lines, and several tiles, can share a scale.
  bool is_inside, is_first_in_tile, is_first;
};

template <int kIndex>
__device__ void WriteScales(const Tile& tile, const Maxima<kIndex>& found, const unsigned* maxima,
                            float* scales, float (&inverses)[kTile]) {
  constexpr Layout kLayout = kLayouts[kIndex];
  if (threadIdx.x / kTile != kIndex) return;
  const int line = threadIdx.x % kTile;
  const Slot slot(kLayout, tile, line);
  const unsigned maximum = !kLayout.has_maxima ? found.OfLine(line)
                           : slot.is_inside    ? maxima[slot.index] & kMagnitudeBits
                                               : 0;
  const float scale = ScaleFor(maximum);
  inverses[line] = __frcp_rn(scale);
  if (slot.is_first) scales[slot.index] = scale;
}

template <int kIndex>
__device__ void WriteValues(const Tile& tile, const Weighted<kIndex>& patch,
                            const float (&inverses)[kTile], char* values) {
  constexpr Layout kLayout = kLayouts[kIndex];
  const int down = PatchRow(), across = PatchColumn();
  float inverse[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    inverse[i] = inverses[(kLayout.columns == 1 ? across : down) * kPatch + i];
  }
  // A line is a row of the patch, or a column if the layout is transposed.
  const auto narrowed = [&](int line) {
    const auto scaled = [&](int step) {
      const int i = kLayout.transposed ? step : line, j = kLayout.transposed ? line : step;
      return patch.At(i, j) * inverse[kLayout.columns == 1 ? j : i];
    };
    const auto pair = [&](int step) { return Narrow(scaled(step), scaled(step + 1)); };
    return uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  };
  values += tile.Start();
  if constexpr (kLayout.transposed) {
    // Threads trade patches, so that neighbours write neighbours. The XOR spreads the banks.
    __shared__ uint2 traded[kTile][kPatches];
#pragma unroll
    for (int j = 0; j < kPatch; ++j) traded[across * kPatch + j][down ^ across] = narrowed(j);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      Store(traded[down * kPatch + j][down ^ across], values, tile.columns, tile.rows,
            tile.column + down * kPatch + j, tile.row + across * kPatch);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      Store(narrowed(i), values, tile.row_end, tile.columns, tile.row + down * kPatch + i,
            tile.column + across * kPatch);
    }
  }
}
