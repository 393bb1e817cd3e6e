// Turns a Python call's keyword arguments into a kernel's argument struct and runs the kernel.
// pybind11 stays behind this interface, in module.cpp, because it is slow to compile.
#pragma once

#include <concepts>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/backend.h"

namespace hk {

// One keyword argument. A tensor converts to a pointer, a Matrix or a Number; an omitted
// optional argument converts to null or zero.
class Field {
 public:
  explicit Field(void* object) : object_(object) {}

  template <class T>
  operator T*() const {
    return static_cast<T*>(address(sizeof(T)));
  }
  template <class T>
  operator Matrix<T>() const {
    return {static_cast<T*>(address(sizeof(T))), stride(0)};
  }
  // A matrix or a stack of them. A single matrix is a stack of one, whose step is never used.
  template <class T>
  operator Strided<T>() const {
    return {static_cast<const T*>(address(sizeof(T))), stride(0), stride(-2), stride(-1)};
  }
  template <class T>
  operator Number<T>() const {
    if (is_tensor()) return {static_cast<const T*>(address(sizeof(T))), 0};
    return {nullptr, get_double()};
  }
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  operator T() const {
    return static_cast<T>(get_integer());
  }
  operator double() const { return get_double(); }
  bool is_omitted() const { return !object_; }
  const char* get_text() const;
  const void* get_bytes() const;        // of a Python bytes object
  Field get_item(int64_t index) const;  // of a Python list
  void* address(std::size_t element_size) const;

 private:
  int64_t stride(int dimension) const;
  int64_t get_integer() const;
  double get_double() const;
  bool is_tensor() const;
  void* object_;
};

// One launch. Reading an argument declares it, so each must be read exactly once.
struct Call {
  const char* kernel_name;
  Backend backend;
  Dtype dtype;
  Context context;
  void* keywords;
  // The names of the keywords that have been read.
  static constexpr int max_arguments = 48;
  mutable int read_count = 0;
  mutable const char* read_names[max_arguments];

  // A required argument: TypeError if it is absent or None.
  Field operator[](const char* name) const;
  Field get_optional(const char* name) const;
  // TypeError if a keyword has not been read.
  void reject_unknown_arguments() const;
};

class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  void* thread_;
};

void add_kernel(const char* name, void (*kernel)(const Call&));
void add_enum(const char* name, const char* enumerators);

template <class Args>
void dispatch(const Args& args, const Call& call) {
  call.reject_unknown_arguments();
  const WithoutGil released;
  switch (call.backend) {
#ifdef HK_HAS_baseline
    case Backend::baseline:
      return run<Backend::baseline>(args, call.context);
#endif
#ifdef HK_HAS_avx2
    case Backend::avx2:
      return run<Backend::avx2>(args, call.context);
#endif
#ifdef HK_HAS_avx512
    case Backend::avx512:
      return run<Backend::avx512>(args, call.context);
#endif
#ifdef HK_HAS_cuda
    case Backend::cuda:
      if constexpr (!requires { requires Args::cpu_only; })
        return run<Backend::cuda>(args, call.context);
      [[fallthrough]];
#endif
    default:
      throw std::logic_error("this backend was not built");
  }
}

// Registers a kernel under a name. `Read` builds its arguments from `(call)`, or from
// `(call, S{})` when the kernel is a template on the stored type. One that takes no 16-bit type
// constrains S to std::floating_point.
struct Binding {
  template <class Read>
  Binding(const char* name, Read) {
    add_kernel(name, [](const Call& call) {
      if constexpr (std::is_invocable_v<Read, const Call&>) {
        return dispatch(Read{}(call), call);
      } else {
        if (call.dtype == Dtype::float32) return dispatch(Read{}(call, float{}), call);
        if (call.dtype == Dtype::float64) return dispatch(Read{}(call, double{}), call);
        if constexpr (std::is_invocable_v<Read, const Call&, Float16>) {
          if (call.dtype == Dtype::float16) return dispatch(Read{}(call, Float16{}), call);
          return dispatch(Read{}(call, BFloat16{}), call);
        }
        throw std::logic_error("this kernel takes float32 or float64");
      }
    });
  }
};

// Exports an HK_ENUM to Python, as `enums[name]`: a dict from each enumerator to its value.
template <class Enum>
struct EnumBinding {
  explicit EnumBinding(const char* name) { add_enum(name, get_enumerators(Enum{})); }
};

}  // namespace hk
