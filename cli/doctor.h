#ifndef CLI_DOCTOR_H
#define CLI_DOCTOR_H

#include <stdbool.h>

/* Reports on this machine's devices and limits. True if RDMA can work here. */
bool check_machine(void);

#endif
