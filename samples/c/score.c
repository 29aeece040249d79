/* score MODEL.pt2: scores two samples with a model of 6 dense features and the keys user, item and tags. */
#include <stdio.h>

#include "recexport.h"

static int fail(void) {
  fprintf(stderr, "%s\n", recexport_last_error());
  return 1;
}

int main(int count, char** arguments) {
  recexport_model* model;
  if (count != 2) return fputs("usage: score MODEL.pt2\n", stderr), 2;
  if (recexport_open(arguments[1], 0, &model)) return fail();

  float dense[2][6] = {{0.5f, 0, 0, 0, 0, 1}, {0, 0, -1, 0, 0, 0}};
  /* Key by key, and within a key sample by sample: user [7] [7], item [1, 2] [3], tags [] [4]. */
  int64_t ids[] = {7, 7, 1, 2, 3, 4};
  int64_t lengths[3][2] = {{1, 1}, {2, 1}, {0, 1}};
  const recexport_input inputs[] = {
      {.tensor = {dense, RECEXPORT_FLOAT32, 2, {2, 6}}},
      {.tensor = {ids, RECEXPORT_INT64, 1, {6}}},
      {.tensor = {lengths, RECEXPORT_INT64, 2, {3, 2}}},
  };
  recexport_tensor scores = {0}; /* the library allocates it */
  const int status = recexport_run(model, inputs, 3, &scores, 1, 0) ? fail() : 0;
  for (int64_t sample = 0; sample < scores.shape[0]; ++sample) {
    printf("%s[%d] = %f\n", recexport_output_name(model, 0), (int)sample, ((float*)scores.data)[sample]);
  }
  recexport_free(scores.data);
  recexport_close(model);
  return status;
}
