#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <source_location>
#include <string>
#include <vector>

#include "zerodrift/errors.h"

namespace zerodrift::test {

// Fails the test unless `body` throws an Error whose message holds all the words.
template <class Error = InputError>
void expect_error(const std::function<void()>& body, const std::vector<std::string>& words,
                  const std::source_location& at = std::source_location::current()) {
  const testing::ScopedTrace trace(at.file_name(), static_cast<int>(at.line()), words.at(0));
  try {
    body();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    for (const std::string& word : words) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, word, error.what());
    }
  }
}

}  // namespace zerodrift::test
