// What the sizes of a call's values must satisfy: the schema's rules, and the model's own assertions.
#pragma once

#include "expression.h"

namespace recexport {

// In the message, {shape} stands for the shape of the subject, and {expected} for the size that would fit.
struct Check : Call {
  Expression holds;
  std::string message;
  int64_t subject;
  std::optional<Expression> expected;

  Check(const Fields& fields, const Scope& scope)
      : holds(fields["holds"], scope), message(fields["message"].word()),
        subject(fields.has("subject") ? scope.value(fields["subject"]) : -1) {
    if (fields.has("expected")) expected.emplace(fields["expected"], scope);
  }

  void run(Frame& frame) const override {
    if (holds(frame)) return;
    std::string said = message;
    const auto fill = [&](std::string_view blank, const std::string& content) {
      if (const auto at = said.find(blank); at != said.npos) said.replace(at, blank.size(), content);
    };
    if (subject >= 0) fill("{shape}", shape_text(frame.at(subject)));
    if (expected) fill("{expected}", text((*expected)(frame)));
    bad_input(said);
  }
};

}  // namespace recexport
