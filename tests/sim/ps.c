/* The simulation has no `verbline ps`, so a process never gets its table. */
#include <stddef.h>

int sim_vbl_ps_file_open(void)
{
    return -1;
}

void *sim_vbl_ps_file_take(void)
{
    return NULL;
}

void sim_vbl_ps_file_close(void)
{
}

void sim_vbl_ps_file_give(void)
{
}
