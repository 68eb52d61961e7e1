// Subtract the mean of the values whose magnitude is under a limit.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

at::Tensor center_shape(const at::Tensor& input, double limit) {
  return at::empty(input.sizes(), input.options());
}

at::Tensor center(const at::Tensor& input, double limit) {
  TORCH_CHECK(input.scalar_type() == at::kFloat, "center takes float32");
  const at::Tensor dense = input.contiguous();
  at::Tensor result = center_shape(dense, limit);
  const float* in = dense.const_data_ptr<float>();
  float* out = result.mutable_data_ptr<float>();
  double sum = 0, count = 0;
  for (int64_t i = 0; i < dense.numel(); i++) {
    if (std::abs(in[i]) < limit) {
      sum += in[i];
      count++;
    }
  }
  const float mean = sum / count;
  for (int64_t i = 0; i < dense.numel(); i++) out[i] = in[i] - mean;
  return result;
}

TORCH_LIBRARY(robust, m) { m.def("center(Tensor input, float limit) -> Tensor"); }
TORCH_LIBRARY_IMPL(robust, CPU, m) { m.impl("center", center); }
TORCH_LIBRARY_IMPL(robust, Meta, m) { m.impl("center", center_shape); }
