#include "policy/editor.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace zerodrift {

CopyOnWriteEditor::CopyOnWriteEditor(const PolicyStore& store, const Master& master)
    : store_(store), master_(master) {}

std::vector<std::string> CopyOnWriteEditor::names() const {
  std::vector<std::string> all;
  for (const StoredTensor& stored : master_.storage().tensors()) all.push_back(stored.name);
  return all;
}

const StoredTensor& CopyOnWriteEditor::find(const std::string& name) const {
  for (const StoredTensor& stored : master_.storage().tensors()) {
    if (stored.name == name) return stored;
  }
  const std::string guess = nearest(name, names());
  fail("the model has no tensor {}{}", name, guess.empty() ? "" : "; did you mean " + guess + "?");
}

std::vector<int64_t> CopyOnWriteEditor::shape(const std::string& name) const {
  return find(name).shape;
}

std::span<float> CopyOnWriteEditor::tensor(const std::string& name) {
  if (!copies_.contains(name)) {
    const StoredTensor& stored = find(name);
    std::vector<float> values(element_count(stored.shape));
    const size_t part = values.size() / stored.parts.size();
    for (size_t i = 0; i < stored.parts.size(); ++i) {
      store_.device().download(master_.value(stored.parts[i]),
                               std::span(values).subspan(i * part, part));
    }
    copies_.emplace(name, std::move(values));
  }
  return copies_.at(name);
}

PreparedUpdate CopyOnWriteEditor::prepare() {
  std::vector<ParameterId> ids;
  std::vector<Tensor> tensors;
  for (const auto& [name, values] : copies_) {
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      fail("the update leaves NaN or infinity in {}; nothing was changed", name);
    }
    size_t first = 0;
    for (const ParameterId id : find(name).parts) {
      const Parameter& parameter = store_.model().parameters()[id];
      ids.push_back(id);
      tensors.push_back(store_.device().from_host(
          std::span(values).subspan(first, parameter.size()), parameter.cols));
      first += parameter.size();
    }
  }
  return {ids, [ids, tensors](Master& master) {
            for (size_t i = 0; i < ids.size(); ++i) master.hold(ids[i], tensors[i]);
          }};
}

}  // namespace zerodrift
