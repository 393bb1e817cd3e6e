// How a kernel is declared. Its argument struct names it: cpu.cpp and cuda.cu each define
// `execute(const Args&, const Context&)` in namespace hk::HK_BACKEND and export it.
#pragma once

#include <cstdint>
#include <type_traits>

namespace hk {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

enum class Backend { baseline, avx2, avx512, cuda };

// An enum whose enumerators' names are available, so that `EnumBinding` can export it to Python.
#define HK_ENUM(Name, ...)                                             \
  enum class Name { __VA_ARGS__ };                                     \
  constexpr const char* get_enumerators(Name) { return #__VA_ARGS__; } \
  static_assert(true)

HK_ENUM(Dtype, float32, float64, bfloat16, float16);

// Tables are stored as S: float, double or one of these, which are computed with as float.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class S>
constexpr bool is_half = sizeof(S) == 2;

template <class S>
using Real = std::conditional_t<is_half<S>, float, std::remove_const_t<S>>;

struct Context {
  int threads;   // CPU only
  int device;    // CUDA only
  void* stream;  // CUDA only
};

template <Backend B, class Args>
void run(const Args& args, const Context& context);

// A matrix whose rows are contiguous and `stride` elements apart; a stride of 0 repeats one row.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;
  constexpr T* operator[](int64_t row) const { return data + row * stride; }
  constexpr Matrix from(int64_t row, int64_t column) const {
    return {(*this)[row] + column, stride};
  }
  constexpr explicit operator bool() const { return data != nullptr; }
};

// A stack of matrices with any strides.
template <class T>
struct Strided {
  const T* data;
  int64_t batch_step, row_step, column_step;
  constexpr const T& operator()(int64_t batch, int64_t row, int64_t column) const {
    return data[batch * batch_step + row * row_step + column * column_step];
  }
};

// A number given by value, or by address when it lives on the device and may change between the
// replays of a CUDA graph.
template <class T>
struct Number {
  const T* address;
  double value;
  constexpr double operator*() const { return address ? *address : value; }
};

}  // namespace hk

#define HK_EXPORT(Args)                                                                 \
  template <>                                                                           \
  void hk::run<hk::Backend::HK_BACKEND>(const hk::Args& args, const Context& context) { \
    hk::HK_BACKEND::execute(args, context);                                             \
  }

#define HK_EXPORT_FLOATS(Args) HK_EXPORT(Args<float>) HK_EXPORT(Args<double>)
#define HK_EXPORT_STORED(Args) \
  HK_EXPORT_FLOATS(Args) HK_EXPORT(Args<hk::BFloat16>) HK_EXPORT(Args<hk::Float16>)
