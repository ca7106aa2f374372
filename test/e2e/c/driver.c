/* driver THREADS SKEW CALLS: calls model.so on the tensors of stdin, and writes those of stdout.
 * Each tensor lies SKEW bytes past an aligned address. Without arguments, it describes them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { GUARD = 256, POISON = 0xFF };

static void describe(const char *role, const padc_tensor *tensor, int count) {
  for (; count--; tensor++) {
    printf("%s %s", role, tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++)
      printf(" %ld %ld", (long)tensor->shape[axis], (long)tensor->strides[axis]);
    puts("");
  }
}

static void require(int holds, const char *failure) {
  if (!holds) fprintf(stderr, "%s\n", failure), exit(1);
}

static void *allocate(size_t bytes, int skew) {
  size_t size = (bytes / GUARD + 4) * GUARD;
  return (char *)memset(aligned_alloc(GUARD, size), POISON, size) + GUARD + skew;
}

int main(int argc, char **argv) {
  if (argc < 4) {
    describe("input", padc_model_inputs, PADC_MODEL_INPUTS);
    describe("output", padc_model_outputs, PADC_MODEL_OUTPUTS);
    return 0;
  }
  padc_model_context *context;
  padc_status status = padc_model_create(PADC_MODEL_INTERFACE, atoi(argv[1]), &context);
  require(status == PADC_OK, padc_model_message(status));
  void *inputs[PADC_MODEL_INPUTS + 1] = {0}, *outputs[PADC_MODEL_OUTPUTS];
  for (int n = 0; n < PADC_MODEL_INPUTS; n++)
    inputs[n] = allocate(padc_model_inputs[n].bytes, atoi(argv[2]));
  for (int n = 0; n < PADC_MODEL_OUTPUTS; n++)
    outputs[n] = allocate(padc_model_outputs[n].bytes, atoi(argv[2]));
  for (int calls = atoi(argv[3]); calls--;) {
    for (int n = 0; n < PADC_MODEL_INPUTS; n++)
      require(fread(inputs[n], padc_model_inputs[n].bytes, 1, stdin), "an input is missing");
    status = padc_model_run(context, (const void *const *)inputs, outputs);
    require(status == PADC_OK, padc_model_message(status));
    for (int n = 0; n < PADC_MODEL_OUTPUTS; n++) {
      unsigned char *start = outputs[n], *end = start + padc_model_outputs[n].bytes;
      for (int at = 0; at < GUARD; at++)
        require(start[-1 - at] == POISON && end[at] == POISON, "a write beside an output");
      fwrite(start, end - start, 1, stdout);
      memset(start, POISON, end - start);
    }
  }
  padc_model_destroy(context);
  return 0;
}
