#include <vector>

#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

// One head of one query row.
struct Query {
  Arithmetic arithmetic;
  const Attention& attention;
  const QueryTile& tile;
  int64_t row;
  int64_t head;

  const HeadShape& shape() const { return attention.cache.shape; }
  Range visible() const { return attention.visible(tile.position + row - tile.rows.begin); }
  float* of(const Tensor& tensor) const { return tensor.row(row) + head * shape().head_dim; }
  float* softmax() const { return attention.softmax.row(row) + 2 * head; }

  float key(int64_t position, int64_t c) const {
    float key = 0;
    with_element(attention.cache.pages.dtype(), [&]<class T>(T) {
      const T* page = attention.cache.keys<T>(tile.pages[position / kPageSize], kv_head());
      key = scalar::widen(page[c * kPageSize + position % kPageSize]);
    });
    return key;
  }
  float value(int64_t position, int64_t c) const {
    float value = 0;
    with_element(attention.cache.pages.dtype(), [&]<class T>(T) {
      const T* page = attention.cache.values<T>(tile.pages[position / kPageSize], kv_head());
      value = scalar::widen(page[position % kPageSize * shape().head_dim + c]);
    });
    return value;
  }

  // Sums over a head's coordinates are a single chain.
  float score(int64_t position) const {
    return reference_chain(
               arithmetic, 0, {0, shape().head_dim}, [&](int64_t c) { return of(attention.q)[c]; },
               [&](int64_t c) { return key(position, c); }) *
           attention.scale;
  }

  float probability(int64_t position) const {
    return math::exp(score(position) - softmax()[0]) * softmax()[1];
  }

  // The gradient of <q, key>.
  float score_gradient(int64_t position, const Tensor& dy) const {
    const Range coordinates{0, shape().head_dim};
    const auto incoming = [&](int64_t c) {
      return scalar::rounded(of(dy)[c], operand_precision(arithmetic));
    };
    const auto mean = static_cast<float>(
        scalar::row_sum(coordinates, [&](int64_t c) { return incoming(c) * of(attention.y)[c]; }));
    const float sum = reference_chain(arithmetic, 0, coordinates, incoming,
                                      [&](int64_t c) { return value(position, c); });
    return probability(position) * (sum - mean) * attention.scale;
  }

  int64_t kv_head() const { return head / shape().group(); }
};

template <class Visit>
void for_each_query(Arithmetic arithmetic, const Attention& attention, const QueryTile& tile,
                    Range heads, const Visit& visit) {
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      visit(Query{arithmetic, attention, tile, row, head});
    }
  }
}

// One tile is one chain, by position and then by head.
void add_key_gradient(Arithmetic arithmetic, const Attention& attention,
                      const AttentionGradients& grads, const QueryTile& tile, int64_t position,
                      int64_t row) {
  const HeadShape& shape = attention.cache.shape;
  for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    std::vector<Query> queries;
    std::vector<float> p;
    std::vector<float> ds;
    Range viewers;
    const Range heads = piece(kv_head, shape.group(), shape.heads);
    for_each_query(arithmetic, attention, tile, heads, [&](const Query& query) {
      const bool sees = !query.visible().within({position, position + 1}).empty();
      if (sees && viewers.empty()) viewers.begin = std::ssize(queries);
      queries.push_back(query);
      if (sees) viewers.end = std::ssize(queries);
      p.push_back(sees ? query.probability(position) : 0);
      ds.push_back(sees ? query.score_gradient(position, grads.dy) : 0);
    });
    for (int64_t c = 0; c < shape.head_dim; ++c) {
      const auto sum = [&](const std::vector<float>& weights, const Tensor& terms) {
        return reference_chain(
            arithmetic, 0, viewers, [&](int64_t u) { return weights[u]; },
            [&](int64_t u) { return queries[u].of(terms)[c]; });
      };
      grads.dk.row(row)[kv_head * shape.head_dim + c] += sum(ds, attention.q);
      grads.dv.row(row)[kv_head * shape.head_dim + c] += sum(p, grads.dy);
    }
  }
}

}  // namespace

void ReferenceDevice::store_kv(const Tensor& k, const Tensor& v, std::span<const KvSlot> slots,
                               const KvCache& cache) {
  const int64_t width = cache.shape.head_dim;
  with_element(cache.pages.dtype(), [&]<class T>(T) {
    for (const auto& [row, page, offset] : slots) {
      for (int64_t i = 0; i < k.cols(); ++i) {
        scalar::put(k.row(row)[i], cache.keys<T>(page, i / width)[i % width * kPageSize + offset]);
        scalar::put(v.row(row)[i], cache.values<T>(page, i / width)[offset * width + i % width]);
      }
    }
  });
}

void ReferenceDevice::attend(const Attention& attention, Precision precision) {
  const HeadShape& shape = attention.cache.shape;
  for (const QueryTile& tile : attention.tiles) {
    for_each_query(arithmetic(), attention, tile, {0, shape.heads}, [&](const Query& query) {
      const Range keys = query.visible();
      std::vector<float> weights(keys.end);
      const auto weight = [&](int64_t j) { return weights[j]; };
      for (int64_t j = keys.begin; j < keys.end; ++j) weights[j] = query.score(j);
      const float maximum = scalar::row_max(keys, weight);
      for (int64_t j = keys.begin; j < keys.end; ++j) weights[j] = math::exp(weights[j] - maximum);
      const float scale = scalar::inverse(scalar::row_sum(keys, weight));
      for (int64_t c = 0; c < shape.head_dim; ++c) {
        const float sum = chains(arithmetic(), 0.0F, keys, kPageSize, weight,
                                 [&](int64_t j) { return query.value(j, c); });
        query.of(attention.y)[c] = scalar::rounded(sum * scale, precision);
      }
      query.softmax()[0] = maximum;
      query.softmax()[1] = scale;
    });
  }
}

void ReferenceDevice::attend_backward(const Attention& attention, const AttentionGradients& grads) {
  const HeadShape& shape = attention.cache.shape;
  for (const QueryTile& tile : attention.tiles) {
    for_each_query(arithmetic(), attention, tile, {0, shape.heads}, [&](const Query& query) {
      const Range keys = query.visible();
      std::vector<float> ds(keys.end);
      for (int64_t j = keys.begin; j < keys.end; ++j) ds[j] = query.score_gradient(j, grads.dy);
      for (int64_t c = 0; c < shape.head_dim; ++c) {
        query.of(grads.dq)[c] = chains(
            arithmetic(), 0.0F, keys, kPageSize, [&](int64_t j) { return ds[j]; },
            [&](int64_t j) { return query.key(j, c); });
      }
    });
  }
  for (const KeySpan& span : grads.spans) {
    for (int64_t t = span.tiles.end - 1; t >= span.tiles.begin; --t) {
      for (int64_t i = 0; i < span.positions.size(); ++i) {
        add_key_gradient(arithmetic(), attention, grads, attention.tiles[t],
                         span.positions.begin + i, span.row + i);
      }
    }
  }
}

void ReferenceDevice::add_sinks(const Sinks& sinks, Precision precision) {
  const int64_t heads = sinks.logits.cols();
  const Tensor y = sinks.y.reshaped(sinks.y.cols() / heads);
  for (int64_t head = 0; head < y.rows(); ++head) {
    const float share =
        scalar::add_sink(sinks.logits.data()[head % heads], sinks.softmax.data() + 2 * head);
    for (float& value : std::span(y.row(head), y.cols()))
      value = scalar::rounded(share * value, precision);
  }
}

void ReferenceDevice::sinks_backward(const Sinks& sinks, const Tensor& dy, const Tensor& terms) {
  const int64_t heads = sinks.logits.cols();
  const int64_t width = dy.cols() / heads;
  for (int64_t head = 0; head < terms.size(); ++head) {
    const double dot = scalar::row_sum({0, width}, [&](int64_t c) {
      return dy.data()[head * width + c] * sinks.y.data()[head * width + c];
    });
    terms.data()[head] = scalar::sink_gradient(sinks.logits.data()[head % heads],
                                               sinks.softmax.data() + 2 * head, dot);
  }
}

}  // namespace zerodrift
