// The bodies of the op table's cases. Each draws its shapes and values from the trial, so one seed
// gives every device the same work.
#pragma once

#include "kernels/trial.h"

namespace zerodrift::test::ops {

void memory(Trial& t);
void convert(Trial& t);
void lookup(Trial& t);
void linear(Trial& t);
void grouped_linear(Trial& t);
void linear_backward(Trial& t);
void quantized_products(Trial& t);
void weight_gradient(Trial& t);
void extreme_products(Trial& t);
void added_products(Trial& t);
void shared_inputs(Trial& t);
void edge_terms(Trial& t);
void denormal_sums(Trial& t);
void leaves(Trial& t);
void adamw(Trial& t);
void adamw_overflowing(Trial& t);

void add(Trial& t);
void copy_columns(Trial& t);
void rms_norm(Trial& t);
void gated_activation(Trial& t);
void rotate(Trial& t);
void remove_value_component(Trial& t);
void route(Trial& t);
void route_in_groups(Trial& t);
void softmax_mean(Trial& t);
void combine(Trial& t);
void add_rows(Trial& t);

void attend_sequences(Trial& t);
void attend_groups(Trial& t);
void denormal_scores(Trial& t);
void sinks(Trial& t);
void convolve(Trial& t);
void decay(Trial& t);
void delta_rule(Trial& t);
void tokens(Trial& t);
void tokens_not_finite(Trial& t);

}  // namespace zerodrift::test::ops
