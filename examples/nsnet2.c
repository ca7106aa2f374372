/* Runs NsNet2 frame by frame, with no Python and no allocation after the start.
 *
 *   padc-compile examples/nsnet2.py:build -o nsnet2.so
 *   cc -O2 -I. examples/nsnet2.c nsnet2.so -Wl,-rpath,'$ORIGIN' -o nsnet2
 *   ./nsnet2 [THREADS] < features.f32 > gains.f32
 *
 * A frame is 161 floats: the log power of each bin goes in, and the gain of each bin comes out.
 */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "nsnet2.h"

static _Alignas(PADC_ALIGNMENT) float features[PADC_NSNET2_INPUT_0_ELEMENTS];
static _Alignas(PADC_ALIGNMENT) float gains[PADC_NSNET2_OUTPUT_0_ELEMENTS];

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* The context keeps the GRUs' state. Returns what went wrong, or NULL. */
static const char *stream(padc_nsnet2_context *context) {
  const void *inputs[] = {features};
  void *outputs[] = {gains};
  size_t frames = 0, bytes;
  double spent = 0;
  while ((bytes = fread(features, 1, sizeof features, stdin)) == sizeof features) {
    double start = microseconds();
    padc_status status = padc_nsnet2_run(context, inputs, outputs);
    spent += microseconds() - start;
    if (status != PADC_OK) return padc_nsnet2_message(status);
    if (!fwrite(gains, sizeof gains, 1, stdout) || fflush(stdout)) return "cannot write the gains";
    frames++;
  }
  if (ferror(stdin)) return "cannot read the features";
  if (bytes) return "the features end in the middle of a frame";
  fprintf(stderr, "%zu frames, %.1f us each\n", frames, frames ? spent / frames : 0);
  return NULL;
}

int main(int argc, char **argv) {
  padc_nsnet2_context *context;
  int threads = argc > 1 ? atoi(argv[1]) : 1;
  padc_status status = padc_nsnet2_create(PADC_NSNET2_INTERFACE, threads, &context);
  const char *failure = status == PADC_OK ? stream(context) : padc_nsnet2_message(status);
  padc_nsnet2_destroy(context);
  if (failure) fprintf(stderr, "%s\n", failure);
  return failure != NULL;
}
