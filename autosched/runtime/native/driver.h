// The CUDA driver's functions, found at run time, so that nothing links to a CUDA library.
// A file lists those that it calls in DRIVER_FUNCTIONS(X) before it includes this.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <stdbool.h>

// The driver's file, such as "libcuda.so.1".
extern const char autosched_driver[];

// cuda.h renames some functions, so each name is expanded before it is quoted.
#define QUOTED(name) #name
#define DECLARE(name) __typeof__(name)* name;
#define LOOK_UP(name) && (driver.name = (__typeof__(name)*)dlsym(library, QUOTED(name)))

static struct {
  DRIVER_FUNCTIONS(DECLARE)
} driver;

// Not for two threads at once.
static bool load_driver(void) {
  static bool is_loaded;
  if (!is_loaded) {
    void* library = dlopen(autosched_driver, RTLD_NOW);
    is_loaded = library DRIVER_FUNCTIONS(LOOK_UP);
  }
  return is_loaded;
}
