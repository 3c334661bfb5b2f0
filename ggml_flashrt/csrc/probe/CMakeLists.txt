# libflashrt-probe, the harness's native helper.
include(../matchers.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(flashrt-probe SHARED EXCLUDE_FROM_ALL ${sources})
set_target_properties(flashrt-probe PROPERTIES CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
target_link_libraries(flashrt-probe PRIVATE flashrt-matchers)
