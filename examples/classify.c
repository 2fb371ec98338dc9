// Classifies a binary PPM photograph with no Python. export_resnet.py says how to build it.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include "resnet50.h"
#define OR_FAIL(holds, why) if (!(holds)) return fprintf(stderr, "%s\n", why), 1

int main(int argc, char **argv) {
  static _Alignas(64) unsigned char pixels[224][224][3];
  static _Alignas(64) float odds[1000];
  FILE *photo = argc == 2 ? fopen(argv[1], "rb") : NULL, *names = fopen("classes.txt", "r");
  FILE *file = fopen("resnet50.weights", "rb");
  size_t w, h, best = 0, size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : 0;
  void *weights = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, fileno(file), 0) : MAP_FAILED;
  OR_FAIL(names && weights != MAP_FAILED, "run export_resnet.py in this folder first");
  OR_FAIL(photo && fscanf(photo, "P6 %5zu %5zu 255%*c", &w, &h) == 2 && w && h, "give a P6 PPM");
  char *rgb = malloc(3 * w * h), name[256] = "";
  OR_FAIL(rgb && fread(rgb, 3, w * h, photo) == w * h, "the photograph is cut short");
  for (size_t side = w < h ? w : h, y = 0; y < 224; y++)  // samples the central square
    for (size_t x = 0, row = (h - side) / 2 + y * side / 224; x < 224; x++)
      memcpy(pixels[y][x], rgb + 3 * (row * w + (w - side) / 2 + x * side / 224), 3);
  const int threads = omp_get_max_threads();
  void *workspace = malloc(tw_resnet50_workspace_bytes(threads));
  const int status = tw_resnet50(pixels, odds, weights, size, workspace, threads);
  if (status) return fprintf(stderr, "status %d: see resnet50.h\n", status), 1;
  for (size_t n = 1; n < 1000; n++) best = odds[n] > odds[best] ? n : best;
  for (size_t n = 0; n <= best; n++) OR_FAIL(fgets(name, 256, names), "classes.txt is cut short");
  printf("%.1f%% %s", 100 * odds[best], name);
}
