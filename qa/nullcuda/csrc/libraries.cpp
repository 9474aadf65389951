// The calls of cuBLAS, NCCL, NVRTC and cuDNN whose answer torch reads. All others get a default.
#include <cstdint>
#include <cstring>

#include "nullcuda.h"

namespace {

constexpr int kCudnnVersion = 91900;  // the one that torch 2.11 was built with
constexpr size_t kCodeBytes = 8;      // of anything that NVRTC is said to have compiled

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

int ncclGetVersion(int* version) {
  *version = 22809;
  return 0;
}

// A communicator is the number of its ranks, which is all that torch asks of one.
int ncclCommInitRankConfig(void** communicator, int ranks) {
  *communicator = new int(ranks);
  return 0;
}

int ncclCommCount(void* communicator, int* ranks) {
  *ranks = *static_cast<int*>(communicator);
  return 0;
}

const char* ncclGetErrorString(int) { return "NCCL is a stand-in here"; }

const char* ncclGetLastError(void*) { return ""; }

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

int nvrtcGetCUBINSize(void*, size_t* bytes) {
  *bytes = kCodeBytes;
  return 0;
}

int nvrtcGetPTXSize(void* program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }

size_t cudnnGetVersion() { return kCudnnVersion; }

size_t cudnnGetCudartVersion() { return 13000; }

int cudnnGetProperty(int part, int* value) {
  const int parts[] = {kCudnnVersion / 10000, kCudnnVersion / 100 % 100, kCudnnVersion % 100};
  *value = parts[part];
  return 0;
}

const char* cudnnGetErrorString(int) { return "cuDNN is a stand-in here"; }

int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  constexpr int kExecutionPlan = 5;
  static char handle;
  if (type == kExecutionPlan) nullcuda::note("plan", "cudnn");
  *descriptor = &handle;
  return 0;
}

// The heuristics offer one engine, which takes any graph. Other lists are empty, and numbers are 0.
int cudnnBackendGetAttribute(void*, int attribute, int type, int64_t wanted, int64_t* count,
                             void* values) {
  constexpr int kHeuristicResults = 202, kInt64 = 3, kInt32 = 23;
  if (count) *count = attribute == kHeuristicResults;
  if (values && type == kInt64) memset(values, 0, wanted * sizeof(int64_t));
  if (values && type == kInt32) memset(values, 0, wanted * sizeof(int32_t));
  return 0;
}

}  // extern "C"
