// The Python module. It includes no torch header, so one binary serves every torch version:
// tensors are read through their Python methods, and Python allocates every output.
#include <pybind11/pybind11.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <map>
#include <string>

#include "common/binding.h"

namespace py = pybind11;

namespace hk {
namespace {

auto& get_kernels() {
  static std::map<std::string, void (*)(const Call&)> by_name;
  return by_name;
}

auto& get_enums() {
  static std::map<std::string, const char*> enumerators_by_name;
  return enumerators_by_name;
}

const EnumBinding<Dtype> dtype_enum("Dtype");

py::dict export_enums() {
  py::dict enums;
  for (const auto& [name, enumerators] : get_enums()) {
    py::dict values;
    int value = 0;
    for (const py::handle enumerator : py::str(enumerators).attr("split")(", ")) {
      values[enumerator] = value++;
    }
    enums[name.c_str()] = values;
  }
  return enums;
}

py::handle handle(void* object) { return static_cast<PyObject*>(object); }

// The backends that were built and that this processor can run, slowest first.
py::dict list_backends() {
  py::dict usable;
#ifdef HK_HAS_baseline
  usable["baseline"] = int(Backend::baseline);
#endif
#ifdef HK_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    usable["avx2"] = int(Backend::avx2);
  }
#endif
#ifdef HK_HAS_avx512
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    usable["avx512"] = int(Backend::avx512);
  }
#endif
#ifdef HK_HAS_cuda
  usable["cuda"] = int(Backend::cuda);
#endif
  return usable;
}

void launch(const std::string& name, int backend, int dtype, int threads, int device,
            std::uintptr_t stream, const py::dict& keywords) {
  const Context context{threads, device, reinterpret_cast<void*>(stream)};
  const auto entry = get_kernels().find(name);
  if (entry == get_kernels().end()) throw py::value_error("there is no kernel named " + name);
  entry->second({name.c_str(), Backend(backend), Dtype(dtype), context, keywords.ptr()});
}

// Page faults dominate the first write to a large output; huge pages need 512 times fewer.
void advise_huge_pages([[maybe_unused]] std::uintptr_t begin, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t page = 2 << 20;
  const std::uintptr_t first = (begin + page - 1) / page * page;
  const std::uintptr_t last = (begin + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// How much freed memory glibc may keep for reuse. Setting it disables glibc's dynamic mmap
// threshold, so that is fixed at the maximum that it would have reached.
void keep_freed_memory([[maybe_unused]] int bytes) {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, bytes);
#endif
}

}  // namespace

void add_kernel(const char* name, void (*kernel)(const Call&)) { get_kernels()[name] = kernel; }

void add_enum(const char* name, const char* enumerators) { get_enums()[name] = enumerators; }

Field Call::get_optional(const char* name) const {
  PyObject* value = PyDict_GetItemString(handle(keywords).ptr(), name);
  if (value) {
    if (read_count == max_arguments) throw std::logic_error("a kernel has too many arguments");
    read_names[read_count++] = name;
  }
  return Field(value == Py_None ? nullptr : value);
}

Field Call::operator[](const char* name) const {
  const Field field = get_optional(name);
  if (field.is_omitted()) {
    throw py::type_error(std::string("kernel ") + kernel_name + " requires the argument " + name);
  }
  return field;
}

void Call::reject_unknown_arguments() const {
  if (read_count == PyDict_Size(handle(keywords).ptr())) return;
  const std::string kernel = std::string("kernel ") + kernel_name;
  for (const py::handle keyword : handle(keywords)) {
    const auto name = keyword.cast<std::string>();
    if (std::find(read_names, read_names + read_count, name) == read_names + read_count) {
      throw py::type_error(kernel + " has no argument " + name);
    }
  }
  throw std::logic_error(kernel + " reads an argument twice");
}

void* Field::address(std::size_t element_size) const {
  if (!object_) return nullptr;
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  static PyObject* const itemsize = PyUnicode_InternFromString("itemsize");
  if (handle(object_).attr(py::handle(itemsize)).cast<std::size_t>() != element_size) {
    throw py::type_error("a kernel was given a tensor of the wrong dtype");
  }
  return reinterpret_cast<void*>(
      handle(object_).attr(py::handle(data_ptr))().cast<std::uintptr_t>());
}

int64_t Field::stride(int dimension) const {
  static PyObject* const stride = PyUnicode_InternFromString("stride");
  return object_ ? handle(object_).attr(py::handle(stride))(dimension).cast<int64_t>() : 0;
}

int64_t Field::get_integer() const { return object_ ? handle(object_).cast<int64_t>() : 0; }
double Field::get_double() const { return object_ ? handle(object_).cast<double>() : 0; }
const char* Field::get_text() const { return PyUnicode_AsUTF8(handle(object_).ptr()); }

const void* Field::get_bytes() const { return PyBytes_AsString(handle(object_).ptr()); }

Field Field::get_item(int64_t index) const {
  PyObject* item = PyList_GetItem(handle(object_).ptr(), index);
  if (!item) throw py::error_already_set();
  return Field(item);
}

bool Field::is_tensor() const {
  return object_ && !PyFloat_Check(handle(object_).ptr()) && !PyLong_Check(handle(object_).ptr());
}

WithoutGil::WithoutGil() : thread_(PyEval_SaveThread()) {}
WithoutGil::~WithoutGil() { PyEval_RestoreThread(static_cast<PyThreadState*>(thread_)); }

}  // namespace hk

PYBIND11_MODULE(HK_MODULE, module) {
  module.attr("interface") = HK_INTERFACE;
  module.attr("version") = HK_VERSION;
  module.attr("backends") = hk::list_backends();
  module.attr("enums") = hk::export_enums();
  module.attr("compiler") = __VERSION__;
#ifdef HK_CUDA_VERSION
  module.attr("cuda_version") = HK_CUDA_VERSION;
  module.attr("cuda_architectures") = HK_CUDA_ARCHITECTURES;
#endif
  module.def("launch", &hk::launch);
  module.def("keep_freed_memory", &hk::keep_freed_memory);
  module.def("advise_huge_pages", &hk::advise_huge_pages);
}
