# A user's project: scripts/check-c-consumers builds a copy of it against an installed turbo-fattn.
cmake_minimum_required(VERSION 3.16)
project(consumer C)

find_package(turbo_fattn 0.1 REQUIRED)

add_executable(with_shared operators.c)
target_link_libraries(with_shared PRIVATE turbo_fattn::turbo_fattn m)

add_executable(with_static operators.c)
target_link_libraries(with_static PRIVATE turbo_fattn::static)
