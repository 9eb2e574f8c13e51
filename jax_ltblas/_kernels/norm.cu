// A stage of a normalisation's forward pass or, with IS_BACKWARD, of its backward pass.
//
// A stage gets each channel's sums from SOURCE, and turns them into TARGET. With one slab, one
// stage goes from the elements to the elements. Otherwise one stage writes each slab's sums and
// another merges them, so no block ever waits for another. GROUP_SIZE neighbouring channels share
// their statistics. norm_tiles.cuh has the other sizes.
//
// With HAS_ADDEND, the cotangent is the sum of two arrays. The stage that sums then also writes it,
// taken back through the activation. With BLENDS, a forward pass also updates running moments.

#include "norm_sums.cuh"
#include "norm_tiles.cuh"

// The totals are the moments in a forward pass. A backward pass takes a shift and a slope for them,
// and gives the gradients of the scale and the bias.
enum Form { kElements, kSlabs, kTotals };
enum Activation { kIdentity, kRelu, kSilu };
// The third array of x's shape is a residual, or the forward pass's result, or a bit for each of
// that result's positive elements. A forward pass reads a residual, and may write the bits.
enum Extra { kNothing, kResidual, kResult, kBits };

constexpr bool kSums = SOURCE == kElements, kApplies = TARGET == kElements;
constexpr bool kHasExtraPack =
    IS_BACKWARD ? EXTRA == kResidual || EXTRA == kResult : EXTRA != kNothing && kApplies;
static_assert(!HAS_ADDEND || (EXTRA == kBits && kSums && !kApplies));
static_assert(IS_BACKWARD || EXTRA != kBits || (PACK == 8 && !kIsRagged));

#if IS_BACKWARD
using Sums = Pull;
#else
using Sums = Spread;
#endif

struct Coefficients {
  float mean, gain, bias, inverse, shift, slope;
};

// What a thread has loaded of one pack.
struct Loaded {
  Pack x, dy, addend, extra;
  unsigned bits, counted;
};

// The gaps keep neighbouring lanes, and neighbouring rows of lanes, in different banks.
__device__ constexpr int Padded(int index) { return index + index / 8 + index / 64; }

struct Shared {
  Sums by_thread[kSums ? Padded(THREADS * kOwn) : 1];
  Sums by_channel[TILE];
  Coefficients coefficients[TILE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline float Activated(float x) {
  return ACTIVATION == kRelu ? Relu(x) : ACTIVATION == kSilu ? Silu(x) : x;
}

// Takes dy's element back through the activation, and gives x's distance from the mean too.
__device__ inline float Cotangent(const Loaded& loaded, int i, const Coefficients& own,
                                  float& distance) {
  const bool is_masked = HAS_MASK && !(loaded.counted >> i & 1);
  const float dy = loaded.dy[i], raw = loaded.x[i] - own.mean;
  // What the mask hides may be NaN, and zero times that would reach the sums.
  distance = is_masked && !isfinite(raw * own.inverse) ? 0 : raw;
  if (EXTRA == kBits) return loaded.bits >> i & 1 ? dy : 0;
  if (EXTRA == kResult) return BackThroughRelu(loaded.extra[i], dy);
  float before = fmaf(distance, own.gain, own.bias);
  if (EXTRA == kResidual) before += loaded.extra[i];
  if (ACTIVATION == kSilu) return BackThroughSilu(is_masked && !isfinite(before) ? 0 : before, dy);
  return ACTIVATION == kRelu ? BackThroughRelu(before, dy) : dy;
}

__device__ inline void Add(Spread (&sums)[kOwn], const Loaded& loaded, unsigned owned,
                           bool may_be_first, const Coefficients (&)[kOwn]) {
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    Spread& own = sums[i % kOwn];
    if ((HAS_MASK || kIsRagged) && !((HAS_MASK ? loaded.counted : owned) >> i & 1)) continue;
    if ((HAS_MASK || kIsRagged || (may_be_first && i < kOwn)) && own.count == 0)
      own.pivot = loaded.x[i];
    own.Add(loaded.x[i]);
  }
}

__device__ inline void Add(Pull (&sums)[kOwn], const Loaded& loaded, unsigned owned, bool,
                           const Coefficients (&own)[kOwn]) {
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    if (kIsRagged && !(owned >> i & 1)) continue;
    float distance;
    const float cotangent = Cotangent(loaded, i, own[i % kOwn], distance);
    sums[i % kOwn].plain += cotangent;
    sums[i % kOwn].weighted = fmaf(cotangent, distance, sums[i % kOwn].weighted);
  }
}

// `spread` is the variance in a forward pass, and the inverse deviation in a backward one. The
// totals that a forward pass gives are the mean, the variance, and the inverse deviation or, if it
// ends there, the count. `count` is the number of values that share their statistics.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    ltblas_norm(const Result* x, const Result* dy, const Result* addend, const void* extra,
                const unsigned char* mask, const float* scale, const float* bias, const float* mean,
                const float* spread, const float* shift, const float* slope,
                const float* running_mean, const float* running_variance, const Sums* slabs_in,
                Sums* slabs_out, Result* result, void* extra_result, float* first_total,
                float* second_total, float* third_total, float* new_mean, float* new_variance,
                int rows, int channels, int slab_count, float count, float epsilon,
                float running_weight, float mean_weight, float variance_weight) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Tile tile(rows, channels);
  const int turns = (tile.Steps() + AHEAD - 1) / AHEAD;

  // The loads run one turn ahead of the arithmetic.
  Loaded now[AHEAD] = {}, next[AHEAD] = {};
  const auto load = [&](Loaded(&into)[AHEAD], int turn) {
#pragma unroll
    for (int u = 0; u < AHEAD; ++u) {
      const Place place = tile.At(turn * AHEAD + u);
      if (!place.owned) continue;
      constexpr bool kIsLastUse = kApplies && !kSums;
      into[u].x.Load<kIsLastUse>(x, place.pack);
      if (IS_BACKWARD) into[u].dy.Load<kIsLastUse || HAS_ADDEND>(dy, place.pack);
      if (HAS_ADDEND) into[u].addend.Load<true>(addend, place.pack);
      if (kHasExtraPack)
        into[u].extra.Load<kIsLastUse>(static_cast<const Result*>(extra), place.pack);
      if (IS_BACKWARD && EXTRA == kBits) {
        const unsigned long long bit = place.pack * PACK;
        into[u].bits = static_cast<const unsigned char*>(extra)[bit / 8] >> bit % 8;
      }
      if (HAS_MASK) into[u].counted = Tile::Counted(mask, place);
    }
  };
  // Going backwards, the second walk finds in the cache what the first read last.
  if (kSums || kApplies) load(next, kSums ? 0 : turns - 1);

  // kParts threads look after each of the tile's channels.
  const int channel = min(int(threadIdx.x / kParts), TILE - 1);
  const bool is_leader = threadIdx.x == channel * kParts;
  const long long index = tile.Index(channel);
  Coefficients mine{}, own[kOwn];
  const auto share_coefficients = [&] {
    if (is_leader) shared.coefficients[channel] = mine;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] = shared.coefficients[Tile::ChannelOf(i)];
  };
  const float own_scale = IS_BACKWARD || kApplies ? scale[index] : 0;
  if (IS_BACKWARD || kApplies) mine.bias = bias[index];
  if (IS_BACKWARD || SOURCE == kTotals) {
    mine.mean = mean[index];
    mine.inverse = IS_BACKWARD ? spread[index] : rsqrtf(spread[index] + epsilon);
    mine.gain = own_scale * mine.inverse;
  }
  const float old_mean = BLENDS ? running_mean[index] : 0;
  const float old_variance = BLENDS ? running_variance[index] : 0;
  if (IS_BACKWARD && SOURCE == kTotals) mine.shift = shift[index], mine.slope = slope[index];

  Sums total{};
  if constexpr (kSums) {
    if (IS_BACKWARD) share_coefficients();
    Sums sums[kOwn] = {};
    for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
      for (int u = 0; u < AHEAD; ++u) now[u] = next[u];
      if (turn + 1 < turns) load(next, turn + 1);
#pragma unroll
      for (int u = 0; u < AHEAD; ++u) {
        const Place place = tile.At(turn * AHEAD + u);
        if (!place.owned) continue;
        if (HAS_ADDEND) {
          float both[PACK];
#pragma unroll
          for (int i = 0; i < PACK; ++i)
            both[i] = now[u].bits >> i & 1 ? now[u].dy[i] + now[u].addend[i] : 0;
          now[u].dy = Pack::Rounding(both);
          now[u].dy.Store<false>(static_cast<Result*>(extra_result), place.pack, place.owned);
        }
        Add(sums, now[u], place.owned, u == 0, own);
      }
#if !IS_BACKWARD
      // With no mask, the pivot is then always the mean of half the values or more.
      if (HAS_MASK || !(turn & (turn + 1))) {
#pragma unroll
        for (Spread& each : sums) each = each.Centred();
      }
#endif
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shared.by_thread[Padded(threadIdx.x * kOwn + i)] = sums[i];
    __syncthreads();
    total = Sums::Merge(IS_LONG ? THREADS : kRowLanes * FOLD * EXTENT, [&](unsigned i) {
      return shared.by_thread[Padded((i / EXTENT * TILE + channel) * EXTENT + i % EXTENT)];
    });
  } else if constexpr (SOURCE == kSlabs) {
    total = Sums::Merge(slab_count, [&](int i) { return slabs_in[index * slab_count + i]; });
  }

  const bool is_writer = is_leader && tile.HasChannel(channel);
  if constexpr (TARGET == kSlabs) {
    if (is_writer) slabs_out[index * gridDim.y + blockIdx.y] = total;
  } else if constexpr (SOURCE != kTotals) {
    const auto of_group = [&](Sums sums) {
      if (GROUP_SIZE == 1) return sums;
      if (is_leader) shared.by_channel[channel] = sums;
      __syncthreads();
      const Sums* const first = shared.by_channel + channel / GROUP_SIZE * GROUP_SIZE;
      return Sums::Merge(GROUP_SIZE, [&](int i) { return first[i]; });
    };
#if IS_BACKWARD
    const float dscale = total.weighted * mine.inverse;
    const Pull group = of_group({mine.gain * total.plain, mine.gain * dscale * mine.inverse});
    mine.shift = -group.plain / count, mine.slope = -group.weighted / count;
    if (is_writer && blockIdx.y == 0)
      first_total[index] = dscale, second_total[index] = total.plain;
#else
    total = of_group(total);
    const float variance = total.Variance();
    mine.mean = total.pivot + total.Offset(), mine.inverse = rsqrtf(variance + epsilon);
    mine.gain = own_scale * mine.inverse;
    if (is_writer && blockIdx.y == 0) {
      first_total[index] = mine.mean, second_total[index] = variance;
      third_total[index] = kApplies ? mine.inverse : total.count;
      if (BLENDS) {
        new_mean[index] = running_weight * old_mean + mean_weight * mine.mean;
        new_variance[index] = running_weight * old_variance + variance_weight * variance;
      }
    }
#endif
  }

  if constexpr (kApplies) {
    share_coefficients();
    // After its own sums, a thread still holds the last turn's packs.
    for (int turn = turns - 1; turn >= 0; --turn) {
#pragma unroll
      for (int u = 0; u < AHEAD; ++u) now[u] = next[u];
      if (turn > 0) load(next, turn - 1);
#pragma unroll
      for (int u = 0; u < AHEAD; ++u) {
        const Place place = tile.At(turn * AHEAD + u);
        if (!place.owned) continue;
        float values[PACK], cotangents[PACK];
        unsigned positive = 0;
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
          const Coefficients& its = own[i % kOwn];
          if (IS_BACKWARD) {
            float distance;
            cotangents[i] = Cotangent(now[u], i, its, distance);
            const bool counts = !HAS_MASK || now[u].counted >> i & 1;
            // The product is rounded as the shift's was, so that a lone value's gradient is zero.
            values[i] = __fmul_rn(its.gain, cotangents[i]) +
                        (counts ? fmaf(its.slope, distance, its.shift) : 0);
          } else {
            float before = fmaf(now[u].x[i] - its.mean, its.gain, its.bias);
            if (kHasExtraPack) before += now[u].extra[i];
            values[i] = Activated(before), positive |= (before > 0) << i;
          }
        }
        Pack::Rounding(values).Store<true>(result, place.pack, place.owned);
        if (IS_BACKWARD && EXTRA != kNothing)
          Pack::Rounding(cotangents)
              .Store<true>(static_cast<Result*>(extra_result), place.pack, place.owned);
        if (!IS_BACKWARD && EXTRA == kBits)
          static_cast<unsigned char*>(extra_result)[place.pack] = positive;
      }
    }
  }
}
