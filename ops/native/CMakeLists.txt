# librecexport, and the back end for Triton. setup.py runs this, and so may anyone who wants them without Python.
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
include_directories(SYSTEM ${NLOHMANN_JSON_INCLUDE_DIR})
add_compile_options(-Wall -fno-math-errno)

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.cpp)
add_library(runtime OBJECT ${runtime})
# Quantized rows must round as they do in torch.
target_compile_options(runtime PRIVATE -ffp-contract=off)
# Else GCC vectorizes no loop that chooses between floats. No result depends on it.
set_source_files_properties(runtime/dtypes.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
target_link_libraries(runtime PRIVATE ZLIB::ZLIB)
set(parts runtime)

function(add_kernels isa)
  add_library(${isa} OBJECT kernels/steps.cpp kernels/calls.cpp)
  target_compile_definitions(${isa} PRIVATE RECEXPORT_ISA="${isa}" RECEXPORT_KERNELS=${isa}_kernels
                                            RECEXPORT_CALLS=${isa}_call)
  target_compile_options(${isa} PRIVATE -ffp-contract=fast ${ARGN})
  set(parts ${parts} ${isa} PARENT_SCOPE)
endfunction()

# Narrowest first, and all after the runtime: of an inline function that several objects hold, the linker keeps the
# first, which then runs on any CPU that calls it.
add_kernels(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512dq -mtune=skylake-avx512)
endif()

function(add_shared name)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE ${parts} Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})
  if(NOT APPLE)
    # Its threads outlive a dlclose.
    target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
  endif()
  install(TARGETS ${name})
endfunction()

add_shared(recexport)
target_include_directories(recexport INTERFACE include)

# It holds the library and binds to that copy, since one server may load the back ends of several releases.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_shared(triton_recexport triton_server/backend.cpp triton_server/served.cpp)
  target_link_options(triton_recexport PRIVATE LINKER:-Bsymbolic-functions)
endif()

install(FILES include/recexport.h TYPE INCLUDE)
