#pragma once

// Everything that the kernels share with other code is included here, before EXPERTD_BEGIN_TARGET, and all that
// follows it is in an unnamed namespace. So the linker never sees a function that needs the wider instructions.
#include "../kernel.h"
#include "../caching.h"
#include "formats.h"

// GCC 12 warns about the deliberately undefined operands in its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <algorithm>
#include <cstring>
#include <type_traits>

#define EXPERTD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define EXPERTD_BEGIN_TARGET(features) EXPERTD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define EXPERTD_END_TARGET             EXPERTD_PRAGMA(clang attribute pop)
#else
#define EXPERTD_BEGIN_TARGET(features) EXPERTD_PRAGMA(GCC push_options) EXPERTD_PRAGMA(GCC target(features))
#define EXPERTD_END_TARGET             EXPERTD_PRAGMA(GCC pop_options)
#endif

// Vectors stay in registers only if these are obeyed.
#define EXPERTD_INLINE inline __attribute__((always_inline))
#define EXPERTD_UNROLL _Pragma("GCC unroll 16")
