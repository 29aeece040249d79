# librecexport. setup.py runs this, and so may anyone who wants the library without Python.
cmake_minimum_required(VERSION 3.24)
project(recexport LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)

include_directories(include runtime kernels)
add_compile_options(-Wall -fno-math-errno)

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.cpp)
add_library(recexport SHARED ${runtime})
target_include_directories(recexport SYSTEM PRIVATE ${NLOHMANN_JSON_INCLUDE_DIR})
target_include_directories(recexport INTERFACE include)
target_link_libraries(recexport PRIVATE Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})
# Quantized rows must round as they do in torch.
target_compile_options(recexport PRIVATE -ffp-contract=off)
if(NOT APPLE)
  # Its threads outlive a dlclose.
  target_link_options(recexport PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
endif()

function(add_kernels isa)
  add_library(${isa} OBJECT kernels/steps.cpp kernels/calls.cpp)
  target_compile_definitions(${isa} PRIVATE RECEXPORT_ISA="${isa}" RECEXPORT_KERNELS=${isa}_kernels
                                            RECEXPORT_CALLS=${isa}_call)
  target_compile_options(${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(recexport PRIVATE ${isa})
endfunction()

# Narrowest first, and all after the runtime: of an inline function that several objects hold, the linker keeps the
# first, which then runs on any CPU that calls it.
add_kernels(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512dq -mtune=skylake-avx512)
endif()

install(TARGETS recexport)
install(FILES include/recexport.h TYPE INCLUDE)
