// The host logic of the kernels as a Python module, for explain() and for tests that have no GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "attention/plan/backward_plan.h"
#include "attention/plan/forward_plan.h"

namespace py = pybind11;
using namespace py::literals;
using namespace flash_ext;
using namespace flash_ext::attention;

namespace {

using Pair = std::pair<int, int>;

Pair as_pair(Range range) { return {range.begin, range.end}; }

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    if (name == name_of(dtype)) return dtype;
  }
  throw std::invalid_argument("dtype must be fp16, bf16 or fp32, not " + name);
}

Problem make_problem(const std::string& dtype, int batch, int heads_q, int heads_kv, int seqlen_q,
                     int seqlen_k, int head_dim_qk, int head_dim_v, int64_t window_left, int64_t window_right,
                     bool general, bool deterministic, bool has_key_range,
                     std::optional<std::array<bool, 4>> mask_axes, std::optional<int> sequences, bool cached,
                     bool int4_cache, int num_splits, bool has_dropout, bool may_decode,
                     std::optional<std::array<bool, 4>> bias_axes, bool trains_bias, bool has_softcap,
                     bool only_softcap, int block_size, std::array<bool, 4> block_axes, int eight_bits) {
  if (std::min({batch, heads_q, heads_kv, seqlen_q, seqlen_k}) < 1 || heads_q % heads_kv != 0) {
    throw std::invalid_argument("sizes must be positive, and heads_q a multiple of heads_kv");
  }
  Problem problem{dtype_named(dtype),
                  batch,
                  heads_q,
                  heads_kv,
                  {head_dim_qk, head_dim_v},
                  Band::of_window(seqlen_q, seqlen_k, window_left, window_right)};
  problem.packed = sequences.has_value();
  problem.sequences = sequences.value_or(batch);
  problem.has_key_range = has_key_range;
  problem.has_dense_mask = mask_axes.has_value();
  problem.has_mask = problem.has_dense_mask || block_size != 0;
  problem.block_size = block_size;
  problem.block_axes = {block_axes[0], block_axes[1], true, true};
  problem.eight_bits = static_cast<EightBits>(eight_bits);
  if (const auto& axes = mask_axes) problem.mask_axes = {(*axes)[0], (*axes)[1], (*axes)[2], (*axes)[3]};
  problem.tier = general ? Tier::kGeneral : Tier::kPlain;
  problem.deterministic = deterministic;
  problem.source = cached ? KeySource::kCache : KeySource::kTensors;
  problem.int4_cache = int4_cache;
  problem.values_in_keys = cached && problem.dims.is_latent();
  problem.num_splits = num_splits;
  problem.has_dropout = has_dropout;
  problem.may_decode = may_decode;
  if (const auto& axes = bias_axes)
    problem.bias = {{(*axes)[0], (*axes)[1], (*axes)[2], (*axes)[3]}, trains_bias};
  problem.has_softcap = has_softcap;
  problem.only_softcap = only_softcap;
  return problem;
}

void bind_model(py::module_& module) {
  py::class_<Band>(module, "Band", "Ranges are half-open (begin, end) pairs.")
      .def(py::init(&Band::of_window<int64_t>), "seqlen_q"_a, "seqlen_k"_a, "window_left"_a = -1,
           "window_right"_a = -1)
      .def("transposed", &Band::transposed)
      .def("is_full", &Band::is_full)
      .def("seen_by", [](const Band& band, int row) { return as_pair(band.seen_by(row)); })
      .def("seen_by_any",
           [](const Band& band, int begin, int end) { return as_pair(band.seen_by_any({begin, end})); })
      .def("seen_by_all",
           [](const Band& band, int begin, int end) { return as_pair(band.seen_by_all({begin, end})); })
      .def(
          "tiles_for",
          [](const Band& band, int begin, int end, int tile_cols) {
            const TileSpan span = band.tiles_for({begin, end}, tile_cols);
            return Pair{span.origin, span.count};
          },
          "-> (origin, count)");

  py::class_<Problem>(module, "Problem")
      .def(py::init(&make_problem), py::kw_only(), "dtype"_a, "batch"_a, "heads_q"_a, "heads_kv"_a,
           "seqlen_q"_a, "seqlen_k"_a, "head_dim_qk"_a, "head_dim_v"_a, "window_left"_a = -1,
           "window_right"_a = -1, "general"_a = false, "deterministic"_a = false, "has_key_range"_a = false,
           "mask_axes"_a = py::none(), "sequences"_a = py::none(), "cached"_a = false, "int4_cache"_a = false,
           "num_splits"_a = 0, "has_dropout"_a = false, "may_decode"_a = false, "bias_axes"_a = py::none(),
           "trains_bias"_a = false, "has_softcap"_a = false, "only_softcap"_a = false, "block_size"_a = 0,
           "block_axes"_a = std::array<bool, 4>{}, "eight_bits"_a = 0);

  py::class_<WorkOrder>(module, "WorkOrder", "A sequence of (batch, kv_head, member, split, first_row).")
      .def_readonly("members", &WorkOrder::members)
      .def_readonly("splits", &WorkOrder::splits)
      .def_readonly("draws_tickets", &WorkOrder::draws_tickets)
      .def("__len__", &WorkOrder::size)
      .def("__getitem__", [](const WorkOrder& order, int index) {
        if (index < 0 || index >= order.size()) throw py::index_error();
        const WorkItem item = order[index];
        return std::tuple{item.batch, item.kv_head, item.member, item.split, item.first_row};
      });

  module.def(
      "share_of",
      [](int total, int part, int parts) {
        if (parts < 1) throw std::invalid_argument("parts must be positive");
        return as_pair(share_of(total, part, parts));
      },
      "total"_a, "part"_a, "parts"_a);
}

// (offset, bytes) by name, of the parts that are there.
py::dict present(std::initializer_list<std::pair<const char*, Part>> parts) {
  py::dict result;
  for (const auto& [name, part] : parts) {
    if (part.bytes > 0) result[name] = std::pair{part.offset, part.bytes};
  }
  return result;
}

void bind_planner(py::module_& module) {
  py::class_<DeviceInfo>(module, "Device")
      .def(py::init([](int capability, int sm_count, int smem_per_block, int64_t l2_bytes) {
             if (sm_count < 1) throw std::invalid_argument("sm_count must be positive");
             return DeviceInfo{capability, sm_count, smem_per_block, l2_bytes};
           }),
           py::kw_only(), "capability"_a, "sm_count"_a, "smem_per_block"_a, "l2_bytes"_a)
      .def_readonly("capability", &DeviceInfo::capability);

  py::class_<KernelId>(module, "Kernel")
      .def_property_readonly("name", &KernelId::name)
      .def_property_readonly("arch", [](const KernelId& id) { return arch_of(id.family); })
      .def_property_readonly("dtype", [](const KernelId& id) { return name_of(id.dtype); })
      .def_property_readonly("head_dims", [](const KernelId& id) { return Pair{id.dims.qk, id.dims.v}; });

  py::class_<LaunchPlan>(module, "LaunchPlan")
      .def_property_readonly("tile_rows", [](const LaunchPlan& plan) { return plan.schedule.block_rows; })
      .def_property_readonly("tile_cols", [](const LaunchPlan& plan) { return plan.schedule.tile_cols; })
      .def_property_readonly("heads_per_block",
                             [](const LaunchPlan& plan) { return 1 << plan.schedule.pair_shift; })
      .def_property_readonly("flexible", [](const LaunchPlan& plan) { return plan.schedule.flexible; })
      .def_property_readonly("order", [](const LaunchPlan& plan) { return plan.schedule.order; })
      .def_property_readonly("slots", [](const LaunchPlan& plan) { return plan.schedule.slots; })
      .def_property_readonly("overlaps_previous",
                             [](const LaunchPlan& plan) { return plan.schedule.overlaps_previous; })
      .def_property_readonly("takes_turns", [](const LaunchPlan& plan) { return plan.schedule.takes_turns; })
      .def_readonly("ctas", &LaunchPlan::ctas)
      .def_property_readonly("parts", [](const LaunchPlan& plan) {
        return present({{"has_work", plan.has_work},
                        {"ticket_counter", plan.ticket_counter},
                        {"places", plan.places},
                        {"ranges", plan.ranges},
                        {"hulls", plan.hulls},
                        {"mask", plan.mask},
                        {"mask_bits", plan.mask_bits}});
      });

  py::class_<ShortPlan>(module, "ShortPlan")
      .def_readonly("ctas", &ShortPlan::ctas)
      .def_readonly("length", &ShortPlan::length)
      .def_readonly("width", &ShortPlan::width)
      .def_readonly("sums_bias", &ShortPlan::sums_bias);

  py::class_<ForwardPlan>(module, "ForwardPlan")
      .def_readonly("launch", &ForwardPlan::launch)
      .def_readonly("short", &ForwardPlan::short_launch)
      .def_readonly("decode", &ForwardPlan::decode)
      .def_property_readonly("eight_bits", [](const ForwardPlan& plan) { return plan.eight_bits.exists(); })
      .def_property_readonly("workspace_bytes", [](const ForwardPlan& plan) { return plan.workspace.bytes; });

  py::class_<BackwardLaunchPlan, LaunchPlan>(module, "BackwardLaunchPlan")
      .def_property_readonly("gradients",
                             [](const BackwardLaunchPlan& plan) { return name_of(plan.gradients); })
      .def_property_readonly(
          "chunk",
          [](const BackwardLaunchPlan& plan) {
            return std::pair{as_pair(plan.chunk.groups), as_pair(plan.chunk.queries)};
          },
          "(groups, queries), where scores are stored");

  py::class_<BackwardPlan>(module, "BackwardPlan")
      .def_readonly("launches", &BackwardPlan::launches)
      .def_readonly("short", &BackwardPlan::short_launch)
      .def_property_readonly("bias_gradient",
                             [](const BackwardPlan& plan) {
                               constexpr const char* kNames[] = {"none", "stored", "summed", "pass"};
                               return kNames[static_cast<int>(plan.bias.way)];
                             })
      .def_readonly("deltas", &BackwardPlan::deltas)
      .def_readonly("splits", &BackwardPlan::splits)
      .def_readonly("passes", &BackwardPlan::passes)
      .def_property_readonly("parts",
                             [](const BackwardPlan& plan) {
                               const BackwardParts& parts = plan.parts;
                               return present({{"terms", parts.terms},
                                               {"sensitive", parts.sensitive},
                                               {"dq_sums", parts.dq_sums},
                                               {"dk_partials", parts.dk_partials},
                                               {"dv_partials", parts.dv_partials},
                                               {"stored_scores", parts.stored.scores},
                                               {"stored_sums", parts.stored.sums}});
                             })
      .def_property_readonly("workspace_bytes",
                             [](const BackwardPlan& plan) { return plan.workspace.bytes; });

  module.def(
      "choose_kernel",
      [](const Problem& problem, const DeviceInfo& device) {
        KernelId kernel{};
        const Status status = choose_kernel(problem, device, kernel);
        if (!status.ok()) throw std::runtime_error(status.message());
        return kernel;
      },
      "problem"_a, "device"_a, "Raises RuntimeError with the reason when there is none.");
  module.def("eight_bit_kernel", &eight_bit_kernel);
  module.def("plan_forward",
             py::overload_cast<const Problem&, const DeviceInfo&, const KernelId&>(&plan_forward),
             "problem"_a, "device"_a, "kernel"_a);
  module.def("plan_backward",
             py::overload_cast<const Problem&, const DeviceInfo&, const KernelId&>(&plan_backward),
             "problem"_a, "device"_a, "kernel"_a);
}

// (sequence, first key, end key, starts the sequence, later parts) for each segment of one worker.
auto segments_of(const Problem& problem, const DecodePlan& plan, const std::vector<int>& lengths,
                 int worker) {
  if (lengths.size() != static_cast<size_t>(problem.batch))
    throw std::invalid_argument("give each sequence a length");
  DecodeParams params{};
  params.problem = problem;
  params.options.window = {-1, -1};
  params.cache.capacity = problem.seqlen_k();
  params.cache.lengths = lengths.data();
  params.workers = plan.workers;
  int64_t cost = 0;
  for (int sequence = 0; sequence < problem.batch; ++sequence) cost += cost_of(params.entry(sequence));
  Segments segments = plan.workers.per_entry > 0
                          ? Segments::of_split(params, worker)
                          : Segments::of({0, problem.batch}, cost, worker, plan.workers.count);
  std::vector<std::tuple<int, int, int, bool, int>> result;
  for (Segment each; segments.next(params, each), each.exists();) {
    result.emplace_back(each.sequence, each.keys.begin, each.keys.end, each.starts_entry, each.later_parts);
  }
  return result;
}

void bind_decoding(py::module_& module) {
  py::class_<DecodePlan>(module, "DecodePlan")
      .def_property_readonly("tile_rows", [](const DecodePlan& plan) { return plan.tiles.queries; })
      .def_property_readonly("tile_cols", [](const DecodePlan& plan) { return plan.tiles.keys; })
      .def_property_readonly("workers", [](const DecodePlan& plan) { return plan.workers.count; })
      .def_readonly("ctas", &DecodePlan::ctas);

  module.def(
      "segments",
      [](const Problem& problem, const DecodePlan& plan, const std::vector<int>& lengths) {
        py::list workers;
        for (int worker = 0; worker < plan.workers.count; ++worker)
          workers.append(segments_of(problem, plan, lengths, worker));
        return workers;
      },
      "problem"_a, "plan"_a, "lengths"_a);
}

}  // namespace

PYBIND11_MODULE(_host, module) {
  bind_model(module);
  bind_planner(module);
  bind_decoding(module);
}
