// Each thread takes one vector of every operand.
#include "common/launch.cuh"
#include "common/pieces.cuh"
#include "common/vector.cuh"
#include "glu/activations.cuh"
#include "glu/glu.h"

namespace flash_ext {
namespace {

template <class T, class Function>
__global__ void __launch_bounds__(kPieceThreads) glu_forward(const __grid_constant__ InPieces<GluForward> p) {
  const auto [index, column, width] = place_of_thread(p);
  const Row<T> gate(p.gate, index, width), up(p.up, index, width), out(p.out, index, width);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const auto raw_gate = gate.load(column), raw_up = up.load(column);
  const Vector gates = gate.unpack(raw_gate), ups = up.unpack(raw_up);
  out.store(column, make_vector([&](int i) { return Function::at(gates[i]).value * ups[i]; }));
}

template <class T, class Function>
__global__ void __launch_bounds__(kPieceThreads)
    glu_backward(const __grid_constant__ InPieces<GluBackward> p) {
  const auto [index, column, width] = place_of_thread(p);
  const Row<T> gate(p.gate, index, width), up(p.up, index, width), dout(p.dout, index, width);
  const Row<T> dgate(p.dgate, index, width), dup(p.dup, index, width);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const auto raw_gate = gate.load(column), raw_up = up.load(column), raw_dout = dout.load(column);
  const Vector gates = gate.unpack(raw_gate), ups = up.unpack(raw_up), incoming = dout.unpack(raw_dout);
  Vector dgates, dups, outs;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const Activated activated = Function::at(gates[i]);
    dgates[i] = incoming[i] * ups[i] * activated.derivative;
    dups[i] = incoming[i] * activated.value;
    outs[i] = activated.value * ups[i];
  }
  dgate.store(column, dgates);
  dup.store(column, dups);
  if (p.out_replaces_dout) dout.store(column, outs);
}

// Calls `run` with the row type and the activation function.
template <class Run, class... Operands>
Status with_instance(Run run, const GluProblem& problem, const Operands&... others) {
  const auto with_function = [&](auto type) {
    if (problem.activation == Activation::kSilu) return run(type, Silu{});
    return problem.activation == Activation::kGelu ? run(type, Gelu{}) : run(type, GeluTanh{});
  };
  return with_row_type(with_function, problem.gate, problem.up, others...);
}

}  // namespace

Status run_glu(const GluForward& problem, cudaStream_t stream) {
  const auto run = [&](auto type, auto function) {
    return launch_pieces<glu_forward<decltype(type), decltype(function)>>(problem, kVectorSize, stream);
  };
  return with_instance(run, problem, problem.out);
}

Status run_glu(const GluBackward& problem, cudaStream_t stream) {
  const auto run = [&](auto type, auto function) {
    return launch_pieces<glu_backward<decltype(type), decltype(function)>>(problem, kVectorSize, stream);
  };
  return with_instance(run, problem, problem.dout, problem.dgate, problem.dup);
}

}  // namespace flash_ext
