cmake_minimum_required(VERSION 3.18)
project(strata LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

# Python reads the structs from the headers. This file has the compiler confirm every offset; see headers.py.
find_package(Python REQUIRED COMPONENTS Interpreter)
file(GLOB declarations CONFIGURE_DEPENDS shm/*.h kernels/*/*.h kernels/*/*.cpp)
add_custom_command(OUTPUT abi_check.cpp DEPENDS kernels/headers.py ${declarations}
                   COMMAND Python::Interpreter -I ${PROJECT_SOURCE_DIR}/kernels/headers.py abi_check.cpp)
add_library(abi_check OBJECT abi_check.cpp)
target_include_directories(abi_check PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(abi_check PROPERTIES POSITION_INDEPENDENT_CODE ON)

function(strata_library name)
  cmake_parse_arguments(LIBRARY "" "" "SOURCES;FLAGS" ${ARGN})
  add_library(strata_${name} MODULE ${LIBRARY_SOURCES})
  target_include_directories(strata_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  # The arithmetic contract names every FMA, so the compiler must add none.
  target_compile_options(strata_${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${LIBRARY_FLAGS})
  target_link_libraries(strata_${name} PRIVATE abi_check Threads::Threads)
  install(TARGETS strata_${name} LIBRARY DESTINATION strata/kernels)
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS kernels/cpu/*.cpp)
file(GLOB host_sources CONFIGURE_DEPENDS kernels/*/*.cpp)
list(REMOVE_ITEM host_sources ${cpu_sources})

# One library per instruction set, so that the linker cannot mix one's inline functions into another.
strata_library(host SOURCES ${host_sources})
strata_library(portable SOURCES ${cpu_sources})
option(STRATA_X86_KERNELS "Also build the kernels for AVX2 and later. The install test leaves them out." ON)
if(STRATA_X86_KERNELS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  strata_library(avx2 SOURCES ${cpu_sources} FLAGS ${avx2})
  strata_library(avxvnni SOURCES ${cpu_sources} FLAGS ${avx2} -mavxvnni)
  strata_library(avx512 SOURCES ${cpu_sources} FLAGS ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
endif()
