#include "model/untrained_token.h"

#include <algorithm>
#include <vector>

#include "model/storage.h"

namespace zerodrift {

bool is_untrained_token(const Path& folder, int64_t token) {
  // Of a squared distance to the mean squared norm of the rows: a distance of about 3%.
  constexpr double kNegligible = 1e-3;

  const Model model = Model::read(folder);
  const TensorFiles files(folder, "model");
  const Storage storage(model, files);
  const int64_t rows = model.spec().vocabulary;
  const int64_t width = model.spec().hidden;
  if (token < 0 || token >= rows) return false;

  std::vector<float> own(width);
  std::vector<float> other(width);
  const auto squared_distance = [&](const std::vector<float>& a, const std::vector<float>& b) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) sum += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
    return sum;
  };
  const std::vector<float> zero(width);
  storage.read(files, model.head(), token * width, own);
  double nearest = squared_distance(own, zero);
  double norms = 0;
  for (int64_t row = 0; row < rows; ++row) {
    storage.read(files, model.head(), row * width, other);
    norms += squared_distance(other, zero);
    if (row != token) nearest = std::min(nearest, squared_distance(own, other));
  }
  return nearest <= kNegligible * norms / static_cast<double>(rows);
}

}  // namespace zerodrift
