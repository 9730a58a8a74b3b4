// The driver's API, as declared in NVIDIA's own header. It refuses what the real driver would, and more, notes each
// call, and runs a kernel by building its source for the host. NVRTC is the real one, except that sources are kept.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

#include <filesystem>
#include <fstream>

#include "emulation.h"
#include "machine.h"

struct CUctx_st { int device; };
struct CUmod_st { int device; const Elf64_Ehdr *image; };
struct CUfunc_st { int device; const Entry *entry; unsigned most_threads; };

static CUctx_st primary[DEVICES] = {{0}, {1}};

static CUresult refuse(const std::string &why, CUresult error) { return note("refused why=" + why), error; }

static std::string folder() { return getenv("STAND_IN_FOLDER"); }

static bool defines(const Elf64_Ehdr *image, const std::string &name) {
  const auto *sections = (const Elf64_Shdr *)((const char *)image + image->e_shoff);
  const char *names = (const char *)image + sections[image->e_shstrndx].sh_offset;
  for (int section = 0; section < image->e_shnum; section++) {
    if (".text." + name == names + sections[section].sh_name) return true;
  }
  return false;
}

static CUfunc_st *emulate(int device, const std::string &name) {
  for (const auto &file : std::filesystem::directory_iterator(folder())) {
    if (file.path().extension() != ".cu") continue;
    std::ifstream stream(file.path());
    const std::string source{std::istreambuf_iterator<char>(stream), {}}, library = file.path().string() + ".so";
    const size_t declared = source.find(" " + name + "(");
    if (declared == std::string::npos) continue;
    const unsigned threads = atoi(&source[source.rfind('(', declared) + 1]);
    if (IS_HOLLOW) return new CUfunc_st{device, nullptr, threads};
    if (!std::filesystem::exists(library) && system((folder() + "/build " + file.path().string()).c_str())) abort();
    const void *entry = dlsym(dlopen(library.c_str(), RTLD_NOW), ("entry_" + name).c_str());
    return new CUfunc_st{device, (const Entry *)entry, threads};
  }
  abort();
}

extern "C" {

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name, int count,
                               const char *const *headers, const char *const *header_names) {
  const std::string path = folder() + "/" + std::to_string(std::hash<std::string>()(source));
  std::ofstream(path) << source;
  rename(path.c_str(), (path + ".cu").c_str());
  const auto real = (decltype(&nvrtcCreateProgram))dlsym(RTLD_NEXT, "nvrtcCreateProgram");
  return real(program, source, name, count, headers, header_names);
}

#define INITIALISED if (!machine().is_initialised) return CUDA_ERROR_NOT_INITIALIZED
#define IN_CONTEXT if (contexts().empty()) return refuse("no_context", CUDA_ERROR_INVALID_CONTEXT)

CUresult cuInit(unsigned) { return machine().is_initialised = true, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 13020, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
  INITIALISED;
  return *count = DEVICES, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  INITIALISED;
  return *device = ordinal, ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = ARCHITECTURES[device] / 10, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = ARCHITECTURES[device] % 10, CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) { return *flags = 0, *active = 1, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  note("retain device=" + std::to_string(device));
  return *context = &primary[device], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return *context = contexts().empty() ? nullptr : &primary[contexts().back()], CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return contexts().push_back(context->device), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext *context) {
  IN_CONTEXT;
  return cuCtxGetCurrent(context), contexts().pop_back(), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  INITIALISED;
  return std::swap(*(int *)mode, capture_mode()), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) return refuse("stream_that_blocks", CUDA_ERROR_INVALID_VALUE);
  return *stream = (CUstream) new Stream{contexts().back()}, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  return *status = CUstreamCaptureStatus(stream && ((Stream *)stream)->capture), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream handle) {
  IN_CONTEXT;
  const bool is_inside = device_of((char *)target + bytes - 1) == contexts().back();
  if (!is_inside || (handle && ((Stream *)handle)->capture)) return refuse("upload", CUDA_ERROR_INVALID_VALUE);
  note("upload stream=" + std::to_string((size_t)handle));
  return memcpy((void *)target, source, bytes), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *bytes) {
  IN_CONTEXT;
  const auto *image = (const Elf64_Ehdr *)bytes;
  const int device = contexts().back();
  if ((size_t)bytes % 8 || image->e_machine != EM_CUDA) return refuse("not_a_cubin", CUDA_ERROR_INVALID_IMAGE);
  const int architecture = image->e_flags >> (image->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 255;
  if (architecture != ARCHITECTURES[device]) return refuse("wrong_architecture", CUDA_ERROR_NO_BINARY_FOR_GPU);
  if (capture_mode() != CU_STREAM_CAPTURE_MODE_RELAXED) return refuse("may_end_a_capture", CUDA_ERROR_NOT_PERMITTED);
  note("load device=" + std::to_string(device));
  return *module = new CUmod_st{device, image}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  LOCKED;
  IN_CONTEXT;
  if (module->device != contexts().back()) return refuse("module_of_another_context", CUDA_ERROR_INVALID_HANDLE);
  if (!defines(module->image, name)) return refuse("no_such_kernel", CUDA_ERROR_NOT_FOUND);
  return *function = emulate(module->device, name), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream handle, void **arguments,
                        void **extra) {
  IN_CONTEXT;
  Stream *const stream = (Stream *)handle;
  const int device = contexts().back();
  if (machine().has_asserted) return CUDA_ERROR_ASSERT;
  if (function->device != device) return refuse("kernel_of_another_context", CUDA_ERROR_INVALID_HANDLE);
  if (stream && stream->device != device) return refuse("stream_of_another_context", CUDA_ERROR_INVALID_HANDLE);
  const bool is_flat = blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && !shared_bytes && !extra;
  if (!is_flat || blocks == 0 || blocks >= 1u << 31 || threads != function->most_threads || threads > 1024) {
    return refuse("launch_limits", CUDA_ERROR_INVALID_VALUE);
  }
  std::vector<void *> values;
  for (const char *letter = IS_HOLLOW ? "" : function->entry->signature; *letter; letter++) {
    void **const words = (void **)*arguments++;
    values.insert(values.end(), words, words + (*letter == 'l' ? LIST_BYTES / 8 : 1));
    // An empty tensor and an unused workspace have no address.
    if (*letter == 'p' && values.back() && device_of(values.back()) != device) {
      return refuse("address_outside_the_device", CUDA_ERROR_ILLEGAL_ADDRESS);
    }
  }
  if (values.size() * 8 > 4096) return refuse("too_many_parameters", CUDA_ERROR_INVALID_VALUE);
  note(std::string(stream && stream->capture ? "node" : "launch") + " device=" + std::to_string(device) +
       " stream=" + std::to_string((size_t)stream));
  if (IS_HOLLOW) return CUDA_SUCCESS;
  queue(stream, [=]() mutable {
    LOCKED;
    static bool backwards = false;
    std::vector<void *> places;
    for (void *&value : values) places.push_back(&value);
    machine().has_asserted |= !run_kernel(*function->entry, blocks, threads, places.data(), backwards ^= true);
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
