// The kernels of device.h as overrides, for inclusion in the body of each implementation.
std::string name() const override;
void convert(const Tensor& from, const Tensor& to) override;
int64_t packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const override;
void pack(std::span<const Packing> packings) override;
void lookup(const Packed& table, Indices rows, const Tensor& out) override;
void linear(std::span<const Product> products, Precision precision) override;
void linear_backward(std::span<const Product> products, bool onto) override;
void weight_gradient(std::span<const WeightGradient> sums) override;
void add(const Tensor& a, float scale, const Tensor& b, const Tensor& out,
         Precision precision) override;
void copy_columns(const ColumnCopy& copy) override;
void rms_norm(const Norm& norm, const Tensor& y, Precision precision) override;
void rms_norm_backward(const Norm& norm, const Tensor& dy, const Tensor& dx,
                       const Tensor& gain_terms) override;
void gated_activation(const GatedActivation& gated, const Tensor& y, Precision precision) override;
void gated_activation_backward(const GatedActivation& gated, const Tensor& dy, const Tensor& dg, const Tensor& dx) override;
void rotate(const Rotation& rotation, const Tensor& x, const Tensor& y,
            Precision precision) override;
void remove_value_component(const ValueComponent& component, const Tensor& z, Precision precision) override;
void remove_value_component_backward(const ValueComponent& component, const Tensor& dz, const Tensor& dy,
                     const Tensor& dv) override;
void store_kv(const Tensor& k, const Tensor& v, std::span<const KvSlot> slots,
              const KvCache& cache) override;
void attend(const Attention& attention, Precision precision) override;
void attend_backward(const Attention& attention, const AttentionGradients& grads) override;
void add_sinks(const Sinks& sinks, Precision precision) override;
void sinks_backward(const Sinks& sinks, const Tensor& dy, const Tensor& terms) override;
void convolve(const Convolution& convolution, const Tensor& y, Precision precision) override;
void convolve_backward(const Convolution& convolution, const Tensor& dy, const Tensor& dx,
                       const Tensor& weight_terms) override;
void decay(const Decay& decay, const Tensor& y) override;
void decay_backward(const Decay& decay, const Tensor& dy, const Tensor& dx,
                    const Tensor& rate_terms) override;
void delta_rule(const DeltaRule& rule, const Tensor& y, Precision precision) override;
void delta_rule_backward(const DeltaRule& rule, const DeltaRuleGradients& grads) override;
void rank_experts(const Tensor& logits, const Tensor& bias, const ExpertGroups& groups,
                  const Tensor& ranking) override;
void route(const Routing& routing, Precision precision) override;
void route_backward(const Routing& routing, const Tensor& dweights, const Tensor& dlogits) override;
void softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                  const Tensor& dlogits) override;
void combine(const Combination& combination, const Tensor& out, Precision precision) override;
void combine_backward(const Combination& combination, const Tensor& dout, const Tensor& dsource,
                      const Tensor& dweights) override;
void add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) override;
void sample(const Tensor& logits, const Filter& filter, std::span<const double> uniforms,
            std::span<TokenScore> scores) override;
void score(const Tensor& logits, const Filter& filter, Indices tokens,
           std::span<TokenScore> scores) override;
void score_backward(const Tensor& logits, const Filter& filter, std::span<const TokenScore> scores,
                    std::span<const ScoreGradient> gradients) override;
std::vector<Digest> leaf_digests(std::span<const Tensor> tensors) override;
std::vector<double> leaf_squares(std::span<const Tensor> tensors) override;
std::vector<double> try_adamw(const AdamStep& step, std::span<const AdamTensors> tensors) override;
void adamw(const AdamStep& step, std::span<const AdamTensors> tensors) override;
