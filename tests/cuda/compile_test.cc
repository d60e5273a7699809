// Compiles for a GPU the kernels of every built-in body. It needs none.
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "shardwise/devices/cuda/compiler.h"
#include "shardwise/devices/native/driver.h"
#include "shardwise/rule/body.h"
#include "shardwise/shardwise.h"
#include "shardwise/verify/sweep.h"

namespace shardwise {
namespace {

// It runs nothing. Whatever is read back is the int64 `read`.
class Recorder final : public native::Driver {
 public:
  Recorder(std::set<std::string>& sources, const int64_t& read)
      : sources_(sources), read_(read) {}

  native::DriverTraits traits() const override { return {}; }
  absl::Status AddQueue(int) override { return {}; }
  absl::StatusOr<native::Memory> Allocate(int, int64_t, const void*) override {
    return std::make_shared<int>();
  }
  absl::Status Read(int, void*, int64_t bytes, void* to) override {
    std::memcpy(to, std::vector(bytes / 8 + 1, read_).data(), bytes);
    return {};
  }
  absl::Status Copy(native::Address, native::Address, int64_t) override {
    return {};
  }
  absl::Status Follow(int, int) override { return {}; }
  absl::Status Run(int, const native::Launch& launch) override {
    sources_.insert(launch.source);
    return {};
  }
  absl::Status Multiply(int, const native::MatrixProduct&) override {
    return {};
  }
  absl::Status Finish(int) override { return {}; }

 private:
  std::set<std::string>& sources_;
  const int64_t& read_;
};

class CompileTest : public testing::Test {
 protected:
  void Record(const Plan& plan, DType dtype = DType::kFloat32) {
    Arrays arrays;
    for (const auto& spec : plan.given().specs) {
      arrays.emplace_back();
      if (spec) arrays.back() = *Array::Allocate(spec->dtype(), spec->shape());
    }
    ASSERT_EQ(shardwise::Run(plan, arrays, backend_).status(),
              absl::OkStatus());
    for (const Step& step : plan.steps()) kernels_.emplace(step.kernel, dtype);
  }

  // The plans that bring a new kernel: other strategies and attributes differ
  // mostly in their loops. False if the op does not take `dtype`.
  bool Record(const std::string& op, DType dtype) {
    const auto calls = SweptCalls(op, mesh_, dtype);
    if (!calls.ok()) return false;
    for (const SweptCall& call : *calls) {
      if (call.sizes != 1) continue;
      const auto plans = Strategies(op, call.inputs, call.attrs,
                                    {.partial_inputs = false}, {}, mesh_);
      for (const Plan& plan : *plans) {
        if (absl::c_any_of(plan.steps(), [&](const Step& step) {
              return !kernels_.contains({step.kernel, dtype});
            }))
          Record(plan, dtype);
      }
    }
    return true;
  }

  void ExpectAllCompile(int capability) {
    for (const std::string& source : sources_) {
      const auto image = cuda::Compile(source, capability);
      ASSERT_TRUE(image.ok())
          << image.status() << source.substr(source.find("\"body\""), 3000);
    }
  }

  const Mesh mesh_ = *Mesh::Create({2});
  std::set<std::string> sources_;
  std::set<std::pair<std::string, DType>> kernels_;
  int64_t read_ = 0;  // A valid index.
  const Backend backend_{
      native::MakeNativeDevice(
          "recorder", std::make_unique<Recorder>(sources_, read_), {0}),
      HostBackend().communicator};
};

TEST_F(CompileTest, EveryBodyCompilesToPtx) {
  const auto whole = [&](const Shape& shape, DType dtype = DType::kFloat32) {
    return *TensorSpec::Replicated(shape, mesh_, dtype);
  };
  read_ = 1;  // The count of boxes.
  const Plan boxed = *InferForward(
      "roi_align",
      {whole({1, 2, 3, 3}), whole({1, 4}), whole({1}, DType::kInt32)},
      {{"output_size", std::vector<int64_t>{2, 2}}});
  Record(boxed);
  Record(*InferGrad(boxed));
  read_ = 0;
  for (const std::string& op : Ops())
    EXPECT_TRUE(Record(op, DType::kFloat32) || Record(op, DType::kInt32)) << op;
  for (const std::string& body : BodyNames()) {
    EXPECT_TRUE(kernels_.contains({body, DType::kFloat32}) ||
                kernels_.contains({body, DType::kInt32}))
        << body;
  }
  ExpectAllCompile(999);
}

TEST_F(CompileTest, EveryDTypeAndPrimitiveCompilesForTuring) {
  for (int type = 0; type < kNumDTypes; ++type) Record("any", DType(type));
  for (const char* op :
       {"gelu", "tanh", "pow", "sin_grad", "softplus", "floor_divide"})
    Record(op, DType::kFloat64);
  for (const char* op : {"bitwise_xor", "floor_divide"})
    Record(op, DType::kInt64);
  for (const char* reduce : {"P(avg)", "P(max)", "P(prod)"}) {
    Record(*Reshard(
        *TensorSpec::FromPlacements({6}, mesh_, reduce, DType::kFloat16),
        *TensorSpec::Replicated({6}, mesh_, DType::kFloat16)));
  }
  const auto buffer = [&] {
    return *backend_.device->Allocate(0, DType::kFloat32, 4096);
  };
  ASSERT_TRUE(backend_.device
                  ->Copy({buffer(), 0, {64, 64}, {1, 64}},
                         {buffer(), 0, {64, 64}, {64, 1}})
                  .ok());
  ExpectAllCompile(75);
}

TEST_F(CompileTest, ACardNewerThanTheToolkitGetsPtx) {
  Record("relu", DType::kFloat32);
  EXPECT_NE(cuda::Compile(*sources_.begin(), 999)->find(".entry Run"),
            std::string::npos);
  EXPECT_NE(cuda::Compile("nonsense", 90).status().message().find("error"),
            std::string::npos);
}

}  // namespace
}  // namespace shardwise
