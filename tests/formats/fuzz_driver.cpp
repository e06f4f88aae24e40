// Reads messages from stdin, each after its 4-byte length, and prints how many were regular.
#include <cstdio>
#include <memory>

#include "examples.h"

int main() {
  int regular = 0;
  for (uint32_t size; fread(&size, sizeof(size), 1, stdin) == 1;) {
    const auto message = std::make_unique<char[]>(size);  // So that any overrun is noticed.
    if (fread(message.get(), 1, size, stdin) != size) return 1;
    std::vector<raydl::Feature> features(3);
    features[0].name = "words";
    features[1].name = "ids";
    features[2].name = "scores";
    regular += raydl::read_examples({{message.get(), size}}, features);
  }
  printf("%d\n", regular);
}
