cmake_minimum_required(VERSION 3.20)
project(qnn_ep LANGUAGES CXX)

option(QNN_EP_PYTHON "Build the extension, which needs the target's Python" ON)
option(QNN_EP_WERROR "Treat compiler warnings as errors" OFF)
option(QNN_EP_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(MSVC)
  add_compile_options(/W3 /utf-8 $<$<BOOL:${QNN_EP_WERROR}>:/WX>)
else()
  add_compile_options(-Wall -Wextra $<$<BOOL:${QNN_EP_WERROR}>:-Werror>)
endif()
if(QNN_EP_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_library(platform STATIC native/platform.cpp)
target_include_directories(platform PUBLIC native)
target_link_libraries(platform PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(native/recorder)

# What drives a backend and runs a graph. It needs neither Python nor ONNX Runtime.
file(GLOB sources CONFIGURE_DEPENDS native/backend/*.cpp native/run/*.cpp)
add_library(core STATIC ${sources})
target_link_libraries(core PUBLIC platform)

# One library is both the Python extension and the ONNX Runtime plugin.
if(QNN_EP_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB sources CONFIGURE_DEPENDS native/bindings/*.cpp native/plugin/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${sources})
  file(STRINGS pyproject.toml version_line REGEX "^version = ")
  string(REGEX MATCH "\".*\"" quoted_version "${version_line}")
  target_compile_definitions(_native PRIVATE QNN_EP_VERSION=${quoted_version})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION qnn_ep)
endif()

install(DIRECTORY templates/ DESTINATION qnn_ep/templates)
install(FILES native/abi/qnn_abi.h DESTINATION qnn_ep/templates)
