#include <utility>

#include "lockstep/backend/checks/op_checks.hpp"

namespace lockstep {
namespace {

void add_conv(Cases& cases, const std::string& name, const Shape& x, int64_t filters, Conv op) {
  OpCaseBuilder builder("conv " + name);
  const Shape weights = {filters, x[1] / op.groups, op.window.rows.size, op.window.columns.size};
  cases.push_back(
      builder.finish(builder.checked(op, {builder.input(x), builder.parameter(weights)})));
}

void add_convs(Cases& cases) {
  const WindowDim same = {3, 1, 1};
  add_conv(cases, "3x3, one channel", {2, 1, 6, 5}, 32, {{same, same}});
  add_conv(cases, "3x3, many channels", {2, 16, 5, 4}, 19, {{same, same}});
  add_conv(cases, "1x1", {3, 5, 3, 4}, 7, {});
  add_conv(cases, "strided", {2, 3, 9, 8}, 4, {{{3, 2, 1}, {2, 3, 0}}});
  add_conv(cases, "dilated", {1, 2, 8, 7}, 3, {{{3, 1, 2, 2}, {2, 1, 0, 3}}});
  add_conv(cases, "grouped", {2, 6, 4, 5}, 4, {{same, same}, 2});
  add_conv(cases, "depthwise", {2, 8, 5, 5}, 8, {{same, {3, 2, 1}}, 8});

  add_conv(cases, "depthwise, 3x3", {2, 19, 5, 4}, 19, {{same, same}, 19});
  add_conv(cases, "depthwise, every width of vector", {1, 87, 3, 4}, 87, {{same, {2, 1, 1}}, 87});
  add_conv(cases, "depthwise, strided", {2, 19, 6, 7}, 19, {{{3, 2, 1}, {3, 2, 1}}, 19});
  add_conv(cases, "depthwise, dilated", {1, 5, 9, 8}, 5, {{{5, 1, 4, 2}, {2, 3, 0}}, 5});
  add_conv(cases, "two filters a channel", {2, 3, 4, 5}, 6, {{same, same}, 3});
  add_conv(cases, "1x1, in blocks", {2, 115, 1, 3}, 117, {});
  add_conv(cases, "1x1, strided", {2, 16, 5, 6}, 7, {{{1, 2}, {1, 2}}});
  add_conv(cases, "patches in blocks", {3, 2, 9, 8}, 3, {{same, same}});
  add_conv(cases, "3x3 by tiles", {1, 17, 9, 10}, 16, {{same, same}});
  add_conv(cases, "3x3 by tiles, other padding", {1, 16, 6, 4}, 16, {{{3, 1, 0}, {3, 1, 2}}});

  OpCaseBuilder builder("conv with computed weights");
  const ValueId weights = builder.map(Scale{2}, builder.parameter({4, 3, 3, 3}));
  const ValueId y = builder.checked(Conv{{same, same}}, {builder.input({2, 3, 4, 4}), weights});
  cases.push_back(builder.finish(y));
}

void add_pools(Cases& cases) {
  const std::pair<const char*, Window> windows[] = {{"2x2", {{2, 2}, {2, 2}}},
                                                    {"overlapping", {{3, 2, 1}, {3, 1, 1}}},
                                                    {"dilated", {{2, 1, 0, 2}, {1, 3}}}};
  for (const auto& [name, window] : windows) {
    OpCaseBuilder builder(std::string("max_pool ") + name);
    cases.push_back(
        builder.finish(builder.checked(MaxPool{window}, {builder.input({2, 19, 5, 7})})));
  }
  OpCaseBuilder builder("max_pool with ties");
  const ValueId half_zeros = builder.map(Relu{}, builder.input({2, 4, 6, 6}));
  cases.push_back(builder.finish(builder.checked(MaxPool{{{2, 2}, {2, 2}}}, {half_zeros})));
}

void add_norms(Cases& cases) {
  for (const Shape& shape : {Shape{3, 5, 7, 6}, {9, 4}, {2, 261, 2, 2}}) {
    for (const bool relu : {false, true}) {
      OpCaseBuilder builder("batch_norm " + shape_text(shape) + (relu ? " and relu" : ""));
      const std::vector<ValueId> operands = {builder.input(shape), builder.parameter({shape[1]}),
                                             builder.parameter({shape[1]})};
      const ValueId y =
          relu ? builder.checked(Elementwise{Relu{}}, {builder.apply(BatchNorm{}, operands)})
               : builder.checked(BatchNorm{}, operands);
      cases.push_back(builder.finish(y));
    }
  }
}

ValueId normed(OpCaseBuilder& builder, ValueId x, int64_t channels) {
  return builder.apply(BatchNorm{},
                       {x, builder.parameter({channels}), builder.parameter({channels})});
}

// Each fused form, which a back end without it runs as separate ops.
void add_fused_norms(Cases& cases) {
  for (const ElementwiseFunction& relu :
       {ElementwiseFunction(Relu{}), ElementwiseFunction(Clip{0, 0.75F})}) {
    const std::string name = "batch_norm, " + op_name(Elementwise{relu});
    OpCaseBuilder plain(name + ", long");
    const ValueId y = normed(plain, plain.input({2, 5, 31, 29}), 5);
    cases.push_back(plain.finish(plain.checked(Elementwise{relu}, {y})));

    // The first block's output has two uses, and the second block's residual is normed too.
    OpCaseBuilder blocks(name + " and residuals");
    const Shape shape = {3, 19, 4, 5};
    const auto block = [&](ValueId x, ValueId residual) {
      const ValueId sum = blocks.map(Add{}, normed(blocks, x, 19), residual);
      return blocks.checked(Elementwise{relu}, {sum});
    };
    const ValueId x = blocks.input(shape);
    const ValueId first = block(x, blocks.input(shape));
    cases.push_back(blocks.finish(block(first, normed(blocks, first, 19))));

    for (const Shape& maps : {Shape{2, 19, 4, 6}, {2, 8, 5, 7}}) {
      OpCaseBuilder pooled(name + " and max_pool of " + shape_text(maps));
      ValueId value = pooled.map(relu, normed(pooled, pooled.input(maps), maps[1]));
      value = pooled.apply(MaxPool{{{2, 2}, {2, 2}}}, {value});
      cases.push_back(pooled.finish(pooled.checked(Elementwise{Scale{2}}, {value})));
    }
  }
}

// Row-major ops between convolutions, which assign_strides runs on channels-last maps uncopied.
void add_ops_between_convs(Cases& cases) {
  OpCaseBuilder builder("a bias, a concat, a slice and an average between convolutions");
  const auto conv = [&](ValueId x, int64_t channels, int64_t filters) {
    return builder.apply(Conv{}, {x, builder.parameter({filters, channels, 1, 1})});
  };
  const ValueId x = conv(builder.input({2, 3, 4, 5}), 3, 6);
  const ValueId biased = builder.map(Add{}, x, builder.parameter({6, 1, 1}));
  const ValueId both = builder.apply(Concat{1}, {biased, conv(x, 6, 3)});
  const View slice = {{2, 7, 2, 3}, {180, 20, 10, -1}, 20 + 5 + 3};
  const ValueId y = conv(builder.apply(slice, {both}), 7, 5);
  cases.push_back(builder.finish(builder.checked(Sum{2, 4}, {y})));
}

void add_transposed_conv(Cases& cases) {
  OpCaseBuilder builder("conv, transposed");
  const ConvInputGrad op = {{{{3, 2, 1}, {2, 2, 0}}}, {2, 3, 8, 10}};
  const ValueId x = builder.input({2, 6, 4, 5});
  cases.push_back(builder.finish(builder.checked(op, {x, builder.parameter({6, 3, 3, 2})})));
}

}  // namespace

void add_conv_cases(Cases& cases) {
  add_convs(cases);
  add_transposed_conv(cases);
  add_pools(cases);
  add_norms(cases);
  add_fused_norms(cases);
  add_ops_between_convs(cases);
}

}  // namespace lockstep
