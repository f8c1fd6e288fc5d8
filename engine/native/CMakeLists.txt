# The entry point for `pip install`. pip builds in a new folder each time, so the real build runs in a
# lasting one (see build.py) and only its results are installed from here.
cmake_minimum_required(VERSION 3.24)
project(expertd NONE)

find_package(Python REQUIRED COMPONENTS Interpreter)

add_custom_target(engine ALL
    COMMAND ${CMAKE_COMMAND} -E env CMAKE_EXECUTABLE=${CMAKE_COMMAND}
            ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/build.py --install ${CMAKE_BINARY_DIR}/lib
    USES_TERMINAL)

install(DIRECTORY ${CMAKE_BINARY_DIR}/lib DESTINATION expertd USE_SOURCE_PERMISSIONS)
