/* Stands in for libFuzzer: runs the named files, and each with every byte changed in turn. */
#include "fuzz.h"

static void run(const uint8_t *data, size_t size)
{
    uint8_t *copy = exact_copy((struct vbl_span){data, size});
    LLVMFuzzerTestOneInput(copy, size);
    free(copy);
}

int main(int argc, char **argv)
{
    static uint8_t data[1 << 20];
    HOLDS(argc > 1);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        HOLDS(file);
        size_t size = fread(data, 1, sizeof data, file);
        fclose(file);
        run(data, size);
        for (size_t at = 0; at < size; at++) {
            uint8_t change = at % 2 ? 0xff : 1 << at / 2 % 8;
            data[at] ^= change;
            run(data, size);
            data[at] ^= change;
        }
    }
    return 0;
}
