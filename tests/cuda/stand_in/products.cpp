// torch's C entry points for products would call cuBLAS itself. These hand their tensors to operators.py instead.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

using Product = int (*)(const char *, AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, double, double);
static Product product;

extern "C" {

void stand_in_set_product(Product given) { product = given; }

AOTITorchError aoti_torch_cuda_mm_out(AtenTensorHandle out, AtenTensorHandle left, AtenTensorHandle right) {
  return product("mm", out, nullptr, left, right, 0, 1);
}

AOTITorchError aoti_torch_cuda_bmm_out(AtenTensorHandle out, AtenTensorHandle left, AtenTensorHandle right) {
  return product("bmm", out, nullptr, left, right, 0, 1);
}

AOTITorchError aoti_torch_cuda_addmm_out(AtenTensorHandle out, AtenTensorHandle addend, AtenTensorHandle left,
                                         AtenTensorHandle right, double beta, double alpha) {
  return product("addmm", out, addend, left, right, beta, alpha);
}

}  // extern "C"
