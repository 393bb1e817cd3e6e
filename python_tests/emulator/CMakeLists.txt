# The native module again, with the .cu files compiled as C++ against the emulator's header.
cmake_minimum_required(VERSION 3.26)
project(hyperrec_emulator LANGUAGES CXX)

include(../../csrc/module.cmake)
hyperrec_add_module(_hyperrec_emulator)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
target_sources(_hyperrec_emulator PRIVATE ${cuda_sources} planted.cpp races.cpp scheduler.cpp)
target_include_directories(_hyperrec_emulator BEFORE PRIVATE .)
target_compile_definitions(_hyperrec_emulator PRIVATE HK_HAS_cuda HK_BACKEND=cuda)
target_compile_options(_hyperrec_emulator PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)

if(SANITIZE)
  file(GLOB cpu_sources CONFIGURE_DEPENDS ${csrc}/*/cpu.cpp)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  add_library(baseline OBJECT ${cpu_sources})
  target_compile_definitions(baseline PRIVATE HK_BACKEND=baseline)
  target_link_libraries(baseline PUBLIC OpenMP::OpenMP_CXX)
  target_link_libraries(_hyperrec_emulator PRIVATE baseline)
  target_compile_definitions(_hyperrec_emulator PRIVATE HK_HAS_baseline)
  # Checks made by calls compile several times faster than inlined ones.
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -w
            --param=asan-instrumentation-with-call-threshold=0)
  target_compile_options(baseline PRIVATE ${flags})
  target_compile_options(_hyperrec_emulator PRIVATE ${flags})
  target_link_options(_hyperrec_emulator PRIVATE -fsanitize=address,undefined)
  # These take far longer to compile than to run, and -Og halves that.
  set_source_files_properties(${cpu_sources} ${csrc}/lorentz/cuda.cu ${csrc}/module.cpp
                              PROPERTIES COMPILE_OPTIONS -Og)
  # With any sanitizer on, GCC declares its own, conflicting, versions of the race detector's hooks.
  set_source_files_properties(races.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
else()
  # The race detector: GCC calls the hooks of races.cpp at each access. Line tables locate a race.
  set_source_files_properties(${cuda_sources} planted.cpp PROPERTIES COMPILE_OPTIONS
                              "-fsanitize=thread;--param=tsan-instrument-func-entry-exit=0;-g1")
  set_source_files_properties(races.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
