// Stands in for NVIDIA's driver. Every call succeeds, and a launch calls `on_launch` instead of running.
#include <stdint.h>
#include <unistd.h>

void (*on_launch)(void *config, void *function, void **parameters);
int load_microseconds;

static intptr_t functions;

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}
int cuModuleLoadData(void **module, void *image) { return usleep(load_microseconds), *module = image, 0; }
int cuModuleGetFunction(intptr_t *function) { return *function = __sync_add_and_fetch(&functions, 1), 0; }
int cuCtxGetCurrent(intptr_t *context) { return *context = 1, 0; }
int cuDeviceGet(int *device) { return *device = 0, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 232448, 0; }  // an H100's shared memory
int cuFuncGetAttribute(int *value) { return *value = 1024, 0; }

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttribute)
