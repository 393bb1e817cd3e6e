# What the native module and the tests' CUDA emulator have in common.
set(csrc ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Link-time optimisation could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
include_directories(${csrc})
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)
if(HYPERREC_STRICT)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB bind_sources CONFIGURE_DEPENDS ${csrc}/*/bind.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${csrc}/*/cuda.cu)
# The package compares this hash with its own when it is imported.
set(interface_script ${csrc}/../hyperrec_kernels/_core/interface.py)
file(GLOB interface_sources CONFIGURE_DEPENDS ${csrc}/*/kernel.h ${csrc}/common/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${interface_script}
             ${interface_sources} ${bind_sources} ${csrc}/module.cpp)
execute_process(COMMAND ${Python_EXECUTABLE} -I ${interface_script} OUTPUT_VARIABLE interface
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${csrc}/../pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "\".*\"" version "${version}")

function(hyperrec_add_module name)
  pybind11_add_module(${name} ${csrc}/module.cpp ${bind_sources})
  set_property(SOURCE ${csrc}/module.cpp PROPERTY COMPILE_DEFINITIONS HK_MODULE=${name}
               HK_INTERFACE="${interface}" HK_VERSION=${version})
endfunction()
