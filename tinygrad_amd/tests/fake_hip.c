// libamdhip64 on the host's memory. It includes the real header, so each prototype is the real one.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <string.h>

// The test provides the memory, and runs the kernels.
void *(*fake_allocate)(size_t nbytes);
int (*fake_launch)(const void *image, const unsigned *sizes, const void *arguments, size_t nbytes);
int fake_allocations, fake_modules;
static int launches, events[2], event_count, failure;

hipError_t hipGetDeviceCount(int *count) { return *count = 2, hipSuccess; }
hipError_t hipSetDevice(int index) { return index < 2 ? hipSuccess : hipErrorInvalidDevice; }
hipError_t hipDeviceSynchronize(void) { return failure; }
const char *hipGetErrorName(hipError_t error) { return "hipErrorOfSomeKind"; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index) {
  strcpy(properties->name, "A card");
  strcpy(properties->gcnArchName, index ? "gfx942:sramecc+:xnack-" : "gfx1100");
  return hipSuccess;
}

hipError_t hipMalloc(void **result, size_t nbytes) {
  if (!(*result = fake_allocate(nbytes))) return hipErrorOutOfMemory;
  return fake_allocations++, hipSuccess;
}
hipError_t hipFree(void *memory) { return fake_allocations--, hipSuccess; }
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, void *from, size_t n) { return memcpy(to, from, n), 0; }
hipError_t hipMemcpyDtoH(void *to, hipDeviceptr_t from, size_t n) { return memcpy(to, from, n), failure; }
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t n, hipStream_t stream) {
  return memcpy(to, from, n), hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  if (((const uint16_t *)image)[8] != 3) return hipErrorInvalidImage;  // it must be linked
  return *module = (hipModule_t)image, fake_modules++, hipSuccess;
}
hipError_t hipModuleUnload(hipModule_t module) { return fake_modules--, hipSuccess; }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return *function = (hipFunction_t)module, *name ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned x, unsigned y, unsigned z, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
  if (shared || stream || parameters || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
    return hipErrorInvalidValue;
  launches++;
  if (fake_launch(function, (unsigned[]){gx, gy, gz, x, y, z}, extra[1], *(size_t *)extra[3]))
    failure = hipErrorIllegalAddress;
  return hipSuccess;
}

// Each launch takes 2 ms.
hipError_t hipEventCreate(hipEvent_t *event) { return *event = (hipEvent_t)&events[event_count++ % 2], 0; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return *(int *)event = launches, 0; }
hipError_t hipEventSynchronize(hipEvent_t event) { return failure; }
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
  return *milliseconds = 2 * (*(int *)end - *(int *)start), hipSuccess;
}
