#pragma once

// The CPU backend is chosen and loaded at run time, so nothing can link to it.
namespace expertd {

// A C function of the loaded CPU backend. Aborts if it has none of that name.
void * find_in_cpu_backend(const char * name);

} // namespace expertd

// The caller includes the header that declares `name`.
#define EXPERTD_CPU_FUNCTION(name) reinterpret_cast<decltype(&name)>(expertd::find_in_cpu_backend(#name))
