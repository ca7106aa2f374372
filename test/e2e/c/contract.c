/* What the header promises, with two libraries in one program. Compiled as C and as C++.
 *   total(x):   state += x;  gives the state        (f32[256, 256], so that threads share it)
 *   other(a, b): gives a + b and a - b              (i32[4]) */
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "other.h"
#include "total.h"

enum { COUNT = PADC_TOTAL_INPUT_0_ELEMENTS };

/* Add `x` to every element, in place, and check them all. */
static void add(padc_total_context *context, float x, float expected) {
  float *tensor = (float *)aligned_alloc(PADC_ALIGNMENT, sizeof(float) * COUNT);
  for (int n = 0; n < COUNT; n++) tensor[n] = x;
  const void *inputs[] = {tensor};
  void *outputs[] = {tensor};
  assert(padc_total_run(context, inputs, outputs) == PADC_OK);
  for (int n = 0; n < COUNT; n++) assert(tensor[n] == expected);
  free(tensor);
}

static padc_total_context *create(int threads) {
  padc_total_context *context;
  assert(padc_total_create(PADC_TOTAL_INTERFACE, threads, &context) == PADC_OK);
  return context;
}

static void *stream(void *unused) {
  padc_total_context *context = create(3);
  for (int call = 1; call <= 30; call++) {
    add(context, 1, 5 + call);
    if (call % 10 == 0) usleep(20000); /* The workers fall asleep. */
  }
  padc_total_destroy(context);
  return unused;
}

static int thread_count(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = -2;
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static void state_belongs_to_a_context(void) {
  int before = thread_count();
  padc_total_context *first = create(1), *second = create(2);
  assert(thread_count() == before + 1);
  add(first, 1, 6), add(second, 2, 7), add(first, 1, 7), add(first, 1, 8);
  padc_total_reset(first);
  add(first, 3, 8), add(second, 2, 9);

  int status;
  if (!fork()) add(second, 1, 10), padc_total_destroy(second), _exit(0);
  assert(wait(&status) > 0 && status == 0);
  padc_total_destroy(first), padc_total_destroy(second);
}

static void contexts_run_side_by_side(void) {
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, stream, NULL));
  stream(NULL);
  pthread_join(thread, NULL);
}

static void outputs_may_overlap_inputs(void) {
  padc_other_context *context;
  assert(padc_other_create(PADC_OTHER_INTERFACE, 2, &context) == PADC_OK);
  alignas(PADC_ALIGNMENT) int32_t a[] = {5, 6, 7, 8}, b[] = {1, 2, 3, 5};
  const int32_t sum[] = {6, 8, 10, 13}, difference[] = {4, 4, 4, 3};
  const void *inputs[] = {a, b};
  void *outputs[] = {a, b};
  assert(padc_other_run(context, inputs, outputs) == PADC_OK);
  assert(!memcmp(a, sum, sizeof a) && !memcmp(b, difference, sizeof b));
  padc_other_destroy(context);
}

static void mistakes_are_reported(void) {
  padc_total_context *context = create(1), *failed = context;
  assert(padc_total_create(PADC_OTHER_INTERFACE, 1, &failed) == PADC_WRONG_HEADER && !failed);
  assert(padc_total_create(PADC_TOTAL_INTERFACE, 0, &failed) == PADC_WRONG_THREADS);
  assert(padc_total_create(PADC_TOTAL_INTERFACE, -1, &failed) == PADC_WRONG_THREADS);
  assert(padc_total_create(PADC_TOTAL_INTERFACE, 65, &failed) == PADC_WRONG_THREADS);
  assert(padc_total_create(PADC_TOTAL_INTERFACE, 1, NULL) == PADC_NULL_POINTER);
  const void *inputs[] = {context};
  void *outputs[] = {NULL};
  assert(padc_total_run(context, inputs, outputs) == PADC_NULL_POINTER);
  assert(padc_total_run(context, NULL, outputs) == PADC_NULL_POINTER);
  assert(padc_total_run(NULL, inputs, outputs) == PADC_NULL_POINTER);
  add(context, 1, 6);
  assert(strstr(padc_total_message(PADC_WRONG_THREADS), "padc_total: threads must be"));
  assert(strstr(padc_other_message(PADC_WRONG_HEADER), "padc_other: the program was built"));
  padc_total_destroy(context), padc_total_destroy(NULL), padc_total_reset(NULL);
}

int main(void) {
  assert(PADC_API_VERSION == 1);
  assert(!strcmp(padc_total_inputs[0].name, "x") && !strcmp(padc_other_outputs[1].type, "int32"));
  state_belongs_to_a_context();
  contexts_run_side_by_side();
  outputs_may_overlap_inputs();
  mistakes_are_reported();
  return 0;
}
