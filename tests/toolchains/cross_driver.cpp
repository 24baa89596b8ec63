// cross_driver LIBRARY ROWS COLUMNS: x and the weight from stdin, the result to stdout, as float32.
// The variant's name goes to stderr.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  const auto run = reinterpret_cast<const char* (*)(float*, int, int)>(dlsym(library, "run"));
  const size_t rows = atoi(argv[2]), columns = atoi(argv[3]), given = (rows + 1) * columns;
  float* arrays = new float[given + rows * columns];
  if (fread(arrays, sizeof(float), given, stdin) != given) return 1;
  fputs(run(arrays, rows, columns), stderr);
  fwrite(arrays + given, sizeof(float), rows * columns, stdout);
}
