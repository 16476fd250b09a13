// Each thread takes one vector of every operand.
#include "common/pieces.cuh"
#include "common/vector.cuh"
#include "glu/glu.h"

namespace flash_ext {
namespace {

template <class T, class Gate>
__global__ void __launch_bounds__(kPieceThreads) add_gated(const __grid_constant__ InPieces<GatedSum> p) {
  const auto [index, column, width] = place_of_thread(p);
  const Row<T> x(p.x, index, width), branch(p.branch, index, width), out(p.out, index, width);
  const Row<Gate> gate(p.gate, index, width);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const auto raw_x = x.load(column), raw_branch = branch.load(column);
  const auto raw_gate = gate.load(column);
  const Vector xs = x.unpack(raw_x), branches = branch.unpack(raw_branch), gates = gate.unpack(raw_gate);
  out.store(column, make_vector([&](int i) { return fmaf(branches[i], gates[i], xs[i]); }));
}

}  // namespace

// Wan's gates are fp32 beside 16-bit tokens, so the gate has a type of its own.
Status run_gated_sum(const GatedSum& problem, cudaStream_t stream) {
  const auto run = [&](auto type) {
    const auto with_gate = [&](auto gate) {
      return launch_pieces<add_gated<decltype(type), decltype(gate)>>(problem, kVectorSize, stream);
    };
    if (!problem.gate.aligned) return with_gate(Unaligned{});
    return problem.gate.dtype == problem.x.dtype ? with_gate(type) : with_gate(AnyType{});
  };
  return with_row_type(run, problem.x, problem.branch, problem.out);
}

}  // namespace flash_ext
