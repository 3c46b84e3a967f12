#ifndef CLI_DOCTOR_H
#define CLI_DOCTOR_H

#include <verbline/verbline.h>

/* Reports on this machine's devices and limits. True if RDMA can work here. */
bool check_machine(void);

/* Reports the driver, the firmware, and which features are used, inside a JSON object. */
void show_features(const struct vbl_port_info *port);

#endif
