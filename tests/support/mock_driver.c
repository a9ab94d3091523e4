// A stand-in for libcuda.so.1, with two 12 GiB cards whose memory is plain RAM.
// MOCK_STATUS fails cuInit, MOCK_CUDA is the version, MOCK_PIN_MIB limits pinning,
// and with MOCK_CORRUPT a copy between the cards changes a byte.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}
static long pinned_mib;

int cuInit(unsigned flags) { return setting("MOCK_STATUS", 0); }
int cuGetErrorName(int status, const char** name) {
  *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : status == 999 ? "CUDA_ERROR_UNKNOWN" : NULL;
  return !*name;
}
int cuDriverGetVersion(int* version) { return *version = setting("MOCK_CUDA", 13000), 0; }
int cuDeviceGetCount(int* count) { return *count = setting("MOCK_GPUS", 2), 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Mock %d", device), 0; }
int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return snprintf(id, size, "0000:0%X:00.0", 10 + device), 0;
}
int cuDeviceGetAttribute(int* value, int which, int device) {
  // The memory of an RTX 3060: 7,501 MHz on 192 bits.
  return *value = which == 75 ? 8 : which == 76 ? 6 : which == 36 ? 7501000 : which == 37 ? 192 : 0, 0;
}
int cuDeviceTotalMem_v2(size_t* total, int device) { return *total = 12ul << 30, 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = 11ul << 30, *total = 12ul << 30, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = &pinned_mib, 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuDeviceCanAccessPeer(int* can, int device, int other) { return *can = 1, 0; }
int cuCtxEnablePeerAccess(void* context, unsigned flags) { return 0; }
int cuMemAlloc_v2(void** address, size_t size) { return *address = malloc(size), 0; }
int cuMemHostRegister_v2(void* memory, size_t size, unsigned flags) {
  return (pinned_mib += size >> 20) > setting("MOCK_PIN_MIB", 1 << 30) ? 2 : 0;
}
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) {
  return memcpy(to, from, size < 8 << 20 ? size : 8 << 20), 0;  // large copies are only timed
}
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyPeer(char* to, void* to_context, const char* from, void* from_context, size_t size) {
  memcpy(to, from, size);
  to[size / 2] += setting("MOCK_CORRUPT", 0);
  return 0;
}
