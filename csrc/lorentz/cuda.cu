// A block is one warp. It copies a tile of consecutive rows into shared memory, where one lane, or
// a few if the rows are long, reduces each row. The results overwrite the tile and are stored
// the same way, so global memory is read once and always coalesced. A row too long for one tile is
// taken in segments, and is read twice.
//
// The loops over a row's elements run in float64 or, where that is slow, in compensated float32.
// A lane repeats a compensated loop in float64 when its numbers are outside the safe range.
#include "cuda/compensated.cuh"
#include "cuda/row_tile.cuh"
#include "lorentz/math.h"

namespace hk::cuda {
namespace {

constexpr int default_lane_bytes = 288;

struct RowTiling {
  int lanes_per_row, segment_width;
  int tile_size;  // the elements between the tiles of two vectors
  bool is_compensated;
};

template <class Program>
constexpr unsigned staged_vectors =
    get_stored_vectors(get_used_vectors(Program::products) | Program::terms | Program::times);

// One lane's part of a row in shared memory.
template <class Program, class S>
struct LaneRow {
  S* row;
  int tile_size, begin, count, lane_count, first_column;

  // Each row starts at another column and wraps around, which puts the lanes in different banks.
  __device__ LaneRow(const RowTiling& tiling, int width, int begin, bool is_active)
      : row(&shared<S>() + lane_index() / tiling.lanes_per_row * width),
        tile_size(tiling.tile_size),
        begin(begin),
        count(is_active ? width - begin : 0),
        lane_count(tiling.lanes_per_row) {
    const unsigned rotated = lane_index() - lane_index() / lane_count * width;
    first_column = rotated % warp_size % maximum(count & -lane_count, 1);
  }

  // The tile of an output is that of the input with the same index.
  __device__ S& get_element(int vector, int column) const {
    return row[__popc(staged_vectors<Program> & (make_set(vector) - 1)) * tile_size + column];
  }

  template <int Unroll, class Body>
  __device__ void for_each_column(Body body) const {
    const int wrapped_count = count & -lane_count,
              last = wrapped_count + (threadIdx.x & (lane_count - 1));
    int column = first_column;
#pragma unroll Unroll
    for (int step = count >> (__ffs(lane_count) - 1); step > 0; --step) {
      body(begin + column);
      column += column + lane_count < wrapped_count ? lane_count : lane_count - wrapped_count;
    }
    if (last < count) body(begin + last);
  }

  // Adds this lane's products to `sums`, unless compensated float32 would lose accuracy on them.
  __device__ bool try_accumulate_compensated(double (&sums)[basis_size][basis_size],
                                             float k) const {
    Compensated products[basis_size][basis_size] = {};
    float magnitudes[loaded_size] = {};
    for_each_column<2>([&](int column) {
      accumulate<Program>(products, [&](int i) {
        const float value = widen(get_element(i, column));
        magnitudes[i] = fmaxf(magnitudes[i], fabsf(value));
        return Compensated{value, 0};
      });
    });
    // The formulas amplify an error in the products by up to ‖x‖² / k.
    bool is_accurate = products[X][X].high <= 0x1p20f * k;
    for (const float x : magnitudes) is_accurate &= x == 0 || (0x1p-45f < x && x < 0x1p50f);
    if (Program::products & dot(D, D)) is_accurate &= products[D][D].high > 0x1p-90f;
    if (!is_accurate) return false;
    for_products<Program::products>(
        [&](int i, int j) { sums[i][j] += products[i][j].to_double(); });
    return true;
  }

  __device__ bool try_combine_compensated(const Result<double>& result) const {
    Result<Compensated> weights;
    bool is_accurate = true;
    HK_UNROLL
    for (int output = 0; output < Program::outputs; ++output) {
      for_each_in<Program::terms>([&](int i) {
        weights.out[output].weight[i] = Compensated::split(result.out[output].weight[i]);
        const float x = fabsf(weights.out[output].weight[i].high);
        is_accurate &= x == 0 || (0x1p-70f < x && x < 0x1p70f);
      });
    }
    if (!is_accurate) return false;
    for_each_column<1>([&](int column) {
      combine<Program>(
          weights, [&](int i) { return Compensated{float(widen(get_element(i, column))), 0}; },
          [&](int output, Compensated sum) {
            get_element(output, column) = narrow<S>(sum.high + sum.low);
          });
    });
    return true;
  }
};

template <class Program, class S>
__global__ void __launch_bounds__(warp_size, 8)
    run_tiles(const __grid_constant__ LorentzRows<S> a, RowTiling tiling) {
  constexpr bool can_compensate = !std::is_same_v<S, double>;
  const int tile_rows = warp_size / tiling.lanes_per_row;
  const int64_t first_row = int64_t(blockIdx.x) * tile_rows;
  const int64_t row_index = first_row + lane_index() / tiling.lanes_per_row;
  const int row_count = minimum<int64_t>(tile_rows, a.rows - first_row);
  const bool is_active = row_index < a.rows;
  const bool is_leader = is_active && threadIdx.x % tiling.lanes_per_row == 0;
  const auto get_width = [&](int64_t offset) -> int {
    return minimum<int64_t>(tiling.segment_width, a.width - offset);
  };
  const auto get_lane_row = [&](int64_t offset) {
    return LaneRow<Program, S>(tiling, get_width(offset), offset ? 0 : Program::space, is_active);
  };
  const auto load_segment = [&](int64_t offset) {
    if (offset > 0 || tiling.segment_width < a.width) __syncwarp();
    S* tile = &shared<S>();
#pragma unroll 1
    for (unsigned left = staged_vectors<Program>; left;
         left &= left - 1, tile += tiling.tile_size) {
      load_tile_async(tile, a.in[__ffs(left) - 1].from(first_row, offset), row_count,
                      get_width(offset));
    }
    commit_copies();
    wait_for_copies();
    __syncwarp();
  };

  Row<double> row{};
  const S scalar = is_active && a.scalar_in ? *a.scalar_in[row_index] : S{};
  row.k = *a.settings.k;
  bool is_compensated = can_compensate && tiling.is_compensated;
  for (int64_t offset = 0; offset < a.width; offset += tiling.segment_width) {
    load_segment(offset);
    const auto lane = get_lane_row(offset);
    if (offset == 0 && is_active) {
      for_each_in<Program::times>([&](int i) { row.time[i] = widen(lane.get_element(i, 0)); });
    }
    if constexpr (can_compensate) {
      is_compensated = is_compensated && lane.try_accumulate_compensated(row.dot, row.k);
    }
    if (is_compensated) continue;
    lane.template for_each_column<8>([&](int column) {
      accumulate<Program>(row.dot,
                          [&](int i) { return double(widen(lane.get_element(i, column))); });
    });
  }
  for (int bit = 1; bit < tiling.lanes_per_row; bit *= 2) {
    for_products<Program::products>(
        [&](int i, int j) { row.dot[i][j] += __shfl_xor_sync(all_lanes, row.dot[i][j], bit); });
  }

  row.scalar = widen(scalar);
  if (measures_pair<Program> && is_active && needs_fine_area(row)) {
    row.fine_area =
        compute_fine_area(a.in[X][row_index] + Program::space, a.in[Y][row_index] + Program::space,
                          a.width - Program::space, row.dot[X][X], row.dot[X][Y]);
  }
  const Result<double> result = Program::evaluate(row, a.settings);
  __syncwarp();  // outputs may overwrite what other lanes have read
  if (is_leader && a.scalar_out) *a.scalar_out[row_index] = narrow<S>(result.scalar);

  for (int64_t offset = 0; Program::outputs > 0 && offset < a.width;
       offset += tiling.segment_width) {
    if (tiling.segment_width < a.width) load_segment(offset);
    const auto lane = get_lane_row(offset);
    bool is_written = false;
    if constexpr (can_compensate)
      is_written = is_compensated && lane.try_combine_compensated(result);
    if (!is_written) {
      lane.template for_each_column<4>([&](int column) {
        combine<Program>(
            result, [&](int i) { return double(widen(lane.get_element(i, column))); },
            [&](int output, double sum) { lane.get_element(output, column) = narrow<S>(sum); });
      });
    }
    HK_UNROLL
    for (int output = 0; output < Program::outputs * Program::space; ++output) {
      if (offset == 0 && is_leader)
        lane.get_element(output, 0) = narrow<S>(result.out[output].time);
    }
    __syncwarp();
#pragma unroll 1
    for (int output = 0; output < Program::outputs; ++output) {
      if (!a.out[output]) continue;
      store_tile(a.out[output].from(first_row, offset), &shared<S>() + output * tiling.tile_size,
                 row_count, get_width(offset));
    }
  }
}

template <class Program, class S>
void launch_tiles(const LorentzRows<S>& a, const Context& context) {
  constexpr int column_bytes = std::popcount(staged_vectors<Program>) * sizeof(S);
  const int lane_columns =
      maximum((a.lane_bytes ? a.lane_bytes : default_lane_bytes) / column_bytes, 1);
  RowTiling tiling{.lanes_per_row = group_size(ceil_div(a.width, lane_columns))};
  const int tile_rows = warp_size / tiling.lanes_per_row;
  tiling.segment_width = minimum<int64_t>(a.width, lane_columns * warp_size);
  tiling.tile_size = round_up(tile_rows * tiling.segment_width, widest_pack<S>);
  tiling.is_compensated = a.arithmetic == LoopArithmetic::automatic
                              ? !has_fast_float64(context)
                              : a.arithmetic == LoopArithmetic::compensated;
  launch(run_tiles<Program, S>, context, ceil_div(a.rows, tile_rows), warp_size,
         tiling.tile_size * column_bytes, a, tiling);
}

}  // namespace

template <class S>
void execute(const LorentzRows<S>& a, const Context& context) {
  dispatch_program<S>(a.op, a.backward,
                      [&]<class Program>(Program) { launch_tiles<Program>(a, context); });
}

}  // namespace hk::cuda

HK_EXPORT_STORED(LorentzRows)
