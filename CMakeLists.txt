cmake_minimum_required(VERSION 3.26)
project(hyperrec_kernels LANGUAGES CXX)

set(HYPERREC_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (when nvcc is found), ON or OFF")
option(HYPERREC_STRICT "Fail on compiler warnings and on register spills" OFF)

include(csrc/module.cmake)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/cpu.cpp)
hyperrec_add_module(_hyperrec_kernels_C)
install(TARGETS _hyperrec_kernels_C LIBRARY DESTINATION .)
file(WRITE ${PROJECT_BINARY_DIR}/interface.txt ${interface})
install(FILES ${PROJECT_BINARY_DIR}/interface.txt DESTINATION hyperrec_kernels/_core)

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "hyperrec_kernels: no OpenMP, so the CPU kernels will use one thread")
endif()

# The same sources are compiled once per instruction set, each into a namespace of that name.
function(add_cpu_backend name)
  add_library(${name} OBJECT ${cpu_sources})
  target_compile_definitions(${name} PRIVATE HK_BACKEND=${name})
  target_compile_options(${name} PRIVATE -fno-math-errno -fno-trapping-math -fopenmp-simd ${ARGN})
  target_link_libraries(${name} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_hyperrec_kernels_C PRIVATE ${name})
  target_compile_definitions(_hyperrec_kernels_C PRIVATE HK_HAS_${name})
endfunction()

add_cpu_backend(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_cpu_backend(avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mf16c -mbmi2)
endif()

set(nvcc "")
if(NOT HYPERREC_CUDA STREQUAL "OFF")
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/build_backend/hyperrec_cuda.py
                          ${CMAKE_CUDA_COMPILER} OUTPUT_VARIABLE plan COMMAND_ERROR_IS_FATAL ANY)
  string(JSON nvcc GET "${plan}" compiler)
endif()

if(nvcc)
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "nvcc")
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    string(JSON CMAKE_CUDA_ARCHITECTURES GET "${plan}" architectures)
  endif()
  enable_language(CUDA)
  add_library(cuda_kernels OBJECT ${cuda_sources})
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20)
  target_compile_definitions(cuda_kernels PRIVATE HK_BACKEND=cuda)
  target_compile_options(cuda_kernels PRIVATE --expt-relaxed-constexpr)
  if(HYPERREC_STRICT)
    target_compile_options(cuda_kernels PRIVATE -Xptxas=--warn-on-spills --Werror=all-warnings)
  endif()
  target_link_libraries(_hyperrec_kernels_C PRIVATE cuda_kernels)
  # torch brings its own cudart; a private static copy cannot clash with it.
  set_target_properties(_hyperrec_kernels_C PROPERTIES CUDA_RUNTIME_LIBRARY Static
                        CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  target_link_options(_hyperrec_kernels_C PRIVATE LINKER:--exclude-libs,ALL)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_hyperrec_kernels_C PRIVATE HK_HAS_cuda
                             HK_CUDA_ARCHITECTURES="${architectures}"
                             HK_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
  message(STATUS "hyperrec_kernels: building the CPU kernels, and CUDA for ${architectures}")
elseif(HYPERREC_CUDA STREQUAL "ON")
  message(FATAL_ERROR "hyperrec_kernels: HYPERREC_CUDA=ON, but no nvcc 12+ was found; set CUDA_HOME")
else()
  set(notice "hyperrec_kernels: building the CPU kernels only. For CUDA, install again with \
HYPERREC_CUDA=ON. With an NVIDIA driver older than 580, install nvcc 12 first.")
  message(WARNING ${notice})
  # pip hides the output of a build that succeeds, so the terminal is told directly.
  execute_process(COMMAND ${CMAKE_COMMAND} -E echo ${notice} OUTPUT_FILE /dev/tty ERROR_QUIET
                  RESULT_VARIABLE ignored)
endif()
