# The recorder: a QNN backend library that writes each call down and forwards it.
add_library(QnnEpRecorder MODULE
  channel.cpp configs.cpp describe.cpp dump.cpp exports.cpp folder.cpp null_backend.cpp symbols.cpp
  tables.cpp)

# Clients look for the System library beside their backend, so a stand-in forwards to the real one.
add_library(QnnSystemForwarder MODULE system_forwarder.cpp)
set_target_properties(QnnSystemForwarder PROPERTIES OUTPUT_NAME QnnSystem)

# The engine of every saver_output.c, built ahead so that Python can replay without a compiler.
add_library(QnnEpReplay MODULE ../replay/library.cpp)

foreach(library QnnEpRecorder QnnSystemForwarder QnnEpReplay)
  target_link_libraries(${library} PRIVATE platform)
  if(WIN32)
    set_target_properties(${library} PROPERTIES PREFIX "")
  endif()
  install(TARGETS ${library} DESTINATION qnn_ep/saver)
endforeach()

install(DIRECTORY ../replay/ DESTINATION qnn_ep/templates/replay FILES_MATCHING PATTERN "*.h")
